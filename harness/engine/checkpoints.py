"""Tensors on disk, and when to save a run's state."""

import logging
import os
import signal
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from filelock import FileLock, Timeout

from cilbench.files import replacing
from cilbench.protocols.errors import Stopped

log = logging.getLogger(__name__)

CHECKPOINT_FILE = "checkpoint.pt"
_COST_SHARE = 0.01


def save_tensors(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # how PyTorch's writer reports a full disk
            raise OSError(f"cannot write {path}: {error.__context__ or error}") from error


def load_tensors(path: Path, device: torch.device) -> dict[str, Any] | None:
    """What `save_tensors` wrote. A damaged file is named and counts as absent."""
    if not path.is_file():
        return None
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the checksums
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        return torch.load(path, map_location=device, weights_only=True)
    except Exception as error:
        log.warning("%s is damaged and was not used (%s)", path, str(error).partition("\n")[0][:120])
        return None


class Checkpoints:
    """Saves as often as a hundredth of the run's time pays for, and when a signal asks the run to stop."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / CHECKPOINT_FILE
        self._least_wait = float(os.environ.get("CILBENCH_CHECKPOINT_SECONDS", 5))
        self._due = time.monotonic() + self._least_wait
        self._signal: int | None = None

    def offer(self, state: Callable[[], dict[str, Any]]) -> None:
        """Called wherever the run could be taken up again."""
        stopping, start = self._signal, time.monotonic()
        if stopping is None and start < self._due:
            return
        try:
            save_tensors(self.path, state())
        except OSError as error:
            log.warning("no checkpoint was saved: %s", error)
        if stopping is not None:
            raise Stopped(stopping)
        end = time.monotonic()
        self._due = end + (self._least_wait and max(self._least_wait, (end - start) / _COST_SHARE))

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
        if self._signal is not None:
            raise Stopped(self._signal)
