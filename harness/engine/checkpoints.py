"""When to save a run's state."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from filelock import FileLock, Timeout

from cilbench.engine.tensors import save_tensors
from cilbench.protocols.errors import Stopped

log = logging.getLogger(__name__)

_COST_SHARE = 0.01
_ASSUMED_BYTES_PER_SECOND = 2e8


class Checkpoints:
    """Saves as often as a hundredth of the run's time pays for, and when a signal asks the run to stop."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._least_wait = float(os.environ.get("CILBENCH_CHECKPOINT_SECONDS", 5))
        self._last = time.monotonic()
        self._due = self._last + self._least_wait
        self._signal: int | None = None

    def offer(self, state: Callable[[], dict[str, Any]]) -> None:
        """Called wherever the run could be taken up again."""
        stopping, start = self._signal, time.monotonic()
        if stopping is None and start < self._due:
            return
        content = state()
        if stopping is None and self._least_wait:
            # The size says what a save will cost before one has been timed, and after the model has grown.
            self._due = self._last + _tensor_bytes(content) / _ASSUMED_BYTES_PER_SECOND / _COST_SHARE
            if start < self._due:
                return
        try:
            save_tensors(self.path, content)
        except OSError as error:
            log.warning("no checkpoint was saved: %s", error)
        if stopping is not None:
            raise Stopped(stopping)
        self._last = end = time.monotonic()
        self._due = end + (self._least_wait and max(self._least_wait, (end - start) / _COST_SHARE))

    def stop_if_asked(self) -> None:
        """Without saving, for work that keeps its own results."""
        if self._signal is not None:
            raise Stopped(self._signal)

    def waiting_for(self, lock: Path, state: Callable[[], dict[str, Any]]) -> AbstractContextManager[object]:
        """Takes a lock that another run may hold for hours, without going deaf to signals."""
        while True:
            with suppress(Timeout):
                return FileLock(lock).acquire(timeout=1)
            if self._signal is not None:
                self.offer(state)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM wait for the end of the step. A second Ctrl-C does not."""

        def note(number: int, _: FrameType | None) -> None:
            if self._signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        self.stop_if_asked()


def _tensor_bytes(content: object) -> int:
    if isinstance(content, dict):
        return sum(map(_tensor_bytes, content.values()))
    return content.nbytes if isinstance(content, torch.Tensor) else 0
