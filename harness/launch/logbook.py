"""Follows a run as it goes: its journal, its progress and its checkpoints."""

import logging
from typing import Any

from cilbench.engine.checkpoints import Checkpoints
from cilbench.engine.loop import TaskLoop
from cilbench.launch.progress import Progress
from cilbench.methods.core.stages import LOGGED
from cilbench.records.journal import Journal
from cilbench.records.record import Setup, TaskResult, headline_curve

log = logging.getLogger(__name__)


class Logbook:
    def __init__(
        self, loop: TaskLoop, setup: Setup, checkpoints: Checkpoints, progress: Progress, saved: dict[str, Any] | None
    ) -> None:
        """With a `saved` checkpoint, it takes the loop and the journal back to that."""
        self.loop, self.setup, self.checkpoints, self.progress = loop, setup, checkpoints, progress
        self.folder = checkpoints.path.parent
        self.journal = Journal(self.folder, saved["journal_size"] if saved else 0)
        self._losses: dict[str, float] = {}
        if saved:
            loop.load_state_dict(saved)
            progress.skip_to(loop.history.images_shown)
            log.info("%s: continuing in task %d", setup.label, len(loop.history.tasks) + 1)

    def state(self) -> dict[str, Any]:
        return self.loop.state_dict() | {"journal_size": self.journal.size}

    def adopt(self, first_task: dict[str, Any]) -> None:
        """Go on from the first task's stages as another run did them."""
        self.loop.load_state_dict(first_task)
        history = self.loop.history
        history.stages = [stage.model_copy(update={"shared": True}) for stage in history.stages]
        self.journal = Journal(self.folder)
        for line in first_task["journal"]:
            self.journal.add(line["step"], line["metrics"])
        self.progress.skip_to(history.images_shown)

    def stepped(self, images: float, stage: str, epochs: int, losses: dict[str, float] | None) -> None:
        history = self.loop.history
        done = history.current.epochs if history.current else 0
        if losses is not None:
            self._losses = losses
            self.journal.add(history.epochs - 1, {_metric(stage, name): value for name, value in losses.items()})
        status = f"task {len(history.tasks) + 1}/{len(self.loop.tasks)} {stage} {done}/{epochs}"
        self.progress.advance(images, status, self._losses if done else {})

    def could_stop(self) -> None:
        self.checkpoints.offer(self.state)

    def ended_task(self, result: TaskResult) -> None:
        (headline,), number = headline_curve(self.setup, [result]), len(self.loop.history.tasks)
        parts = {name: getattr(headline, name) for name in ("top5", "old", "new")}
        parts |= {"head": result.head.top1, "nme": result.nme and result.nme.top1}
        self.journal.add(number - 1, {"accuracy": headline.top1} | {f"accuracy/{k}": v for k, v in parts.items()})
        place = f"task {number}/{len(self.loop.tasks)}"
        log.info("%s: %s, %.2f%% on %d classes", self.setup.label, place, headline.top1, result.classes)


def _metric(stage: str, term: str) -> str:
    return f"{LOGGED}{stage}/{term.removeprefix(LOGGED)}" if term.startswith(LOGGED) else f"loss/{stage}/{term}"
