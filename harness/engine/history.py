"""What a run has done so far. With the method's state and the exemplars, it is all that a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cilbench.records.record import StageResult, TaskResult

_ROWS = ("rows", "replayed_rows")


@dataclass
class StageUnderWay:
    rows: np.ndarray
    replayed_rows: np.ndarray
    seconds: float = 0
    epochs: int = 0
    images_shown: float = 0
    peak_bytes: int | None = None
    trainer: dict[str, Any] | None = None

    def result(self, name: str, seconds: float, held_bytes: int) -> StageResult:
        peak = None if self.peak_bytes is None else held_bytes + self.peak_bytes
        return StageResult(name=name, images=len(self.rows), epochs=self.epochs, seconds=seconds, peak_bytes=peak)


@dataclass
class History:
    tasks: list[TaskResult] = field(default_factory=list)
    stages: list[StageResult] = field(default_factory=list)
    """The finished stages of the task under way."""
    current: StageUnderWay | None = None
    predictions: dict[str, Tensor] = field(default_factory=dict)

    @property
    def epochs(self) -> int:
        return sum(stage.epochs for stage in self._all_stages()) + (self.current.epochs if self.current else 0)

    @property
    def images_shown(self) -> float:
        finished = sum(stage.images * stage.epochs for stage in self._all_stages())
        return finished + (self.current.images_shown if self.current else 0)

    def _all_stages(self) -> list[StageResult]:
        return [stage for task in self.tasks for stage in task.stages] + self.stages

    def state_dict(self) -> dict[str, Any]:
        return {
            "tasks": [result.model_dump_json() for result in self.tasks],
            "stages": [result.model_dump_json() for result in self.stages],
            "current": self.current
            and vars(self.current) | {name: torch.tensor(vars(self.current)[name]) for name in _ROWS},
            "predictions": self.predictions,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        current = state["current"]
        return cls(
            [TaskResult.model_validate_json(result) for result in state["tasks"]],
            [StageResult.model_validate_json(result) for result in state["stages"]],
            current and StageUnderWay(**current | {name: current[name].numpy() for name in _ROWS}),
            state["predictions"],
        )
