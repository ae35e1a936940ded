"""A bar with the time remaining on a terminal, and plain lines anywhere else."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 20


class Progress:
    """Work is counted in images shown to the network."""

    def __init__(self, label: str, total: int, bar: progress.Progress | None) -> None:
        self.label, self.total, self.bar = label, total, bar
        self.handle = bar.add_task(label.split()[0], total=total, status="", left="") if bar else progress.TaskID(0)
        self.done = self.skipped = 0.0
        self.start = self.last_line = time.monotonic()

    def skip_to(self, images: float) -> None:
        """Count work that was done earlier, and so says nothing about speed."""
        self.done = self.skipped = images
        self.start = time.monotonic()

    def advance(self, images: float, status: str, losses: Mapping[str, float]) -> None:
        self.done += images
        now = time.monotonic()
        if not self.bar and now - self.last_line < _SECONDS_BETWEEN_LINES:
            return
        left = timedelta(
            seconds=round((now - self.start) * max(0, self.total - self.done) / (self.done - self.skipped))
        )
        status += "".join(f"  {name} {value:.3f}" for name, value in losses.items())
        if self.bar:
            self.bar.update(self.handle, completed=self.done, status=status, left=left)
        else:
            self.last_line = now
            log.info("%s: %s  (%.0f%%, about %s left)", self.label, status, 100 * self.done / self.total, left)


@contextmanager
def showing_progress(label: str, total: int, allow_bar: bool) -> Iterator[Progress]:
    console = Console(stderr=True)
    if not (allow_bar and console.is_terminal):
        yield Progress(label, total, None)
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=16),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[left]} left  {task.fields[status]}", markup=False),
    )
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        yield Progress(label, total, bar)
