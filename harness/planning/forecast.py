"""What a run will do and hold, worked out on the meta device: no data, no memory, no training."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cilbench.engine.accounting import footprint, images_held
from cilbench.engine.conditions import Conditions
from cilbench.engine.growth import Network, build, grow
from cilbench.engine.pools import pool_sizes
from cilbench.methods import MethodConfig, Pool, Protocol, Recipe, Task, Train
from cilbench.methods.core.registry import MethodType
from cilbench.planning.peaks import estimated_peak
from cilbench.protocols.memory import Footprint
from cilbench.records.record import Precision


@dataclass(frozen=True)
class StageForecast:
    name: str
    pool: Pool
    images: int
    recipe: Recipe | None
    peak_bytes: int | None = None


@dataclass(frozen=True)
class TaskForecast:
    task: Task
    stages: list[StageForecast]
    footprint: Footprint
    holds_float64: bool

    @property
    def is_balanced(self) -> bool:
        """Whether the exemplar rule decides which new images one of its stages reads."""
        return any(stage.pool in (Pool.BALANCED_HERDED, Pool.BALANCED_RANDOM) for stage in self.stages)


def forecast(
    kind: MethodType,
    config: MethodConfig,
    protocol: Protocol,
    class_sizes: Sequence[int],
    epochs_scale: float = 1,
    network: Network | None = None,
    peaks_in: Precision | None = None,
) -> list[TaskForecast]:
    """`class_sizes` counts the training images in the class order. Peaks take a second, so they must be asked for."""
    meta = Conditions(seed=0, device=torch.device("meta"))
    tasks: list[TaskForecast] = []
    held: list[int] = []
    with torch.random.fork_rng(devices=[]):
        method = build(kind, config, protocol, meta, network=network)
        for task in protocol.tasks:
            grow(method, task, meta)
            stages = []
            for stage in method.stages(task):
                old, new = pool_sizes(
                    stage.data, held, class_sizes[task.old_classes : task.classes], protocol.exemplars
                )
                images, recipe, peak = sum(old) + sum(new), None, None
                if isinstance(stage, Train):
                    recipe = stage.recipe.scaled(epochs_scale)
                    peak = peaks_in and estimated_peak(method, stage, images, peaks_in)
                stages.append(StageForecast(stage.name, stage.data, images, recipe, peak))
            held = images_held(method, protocol, class_sizes[: task.classes])
            holds_float64 = any(tensor.dtype == torch.float64 for tensor in method.state_dict().values())
            tasks.append(TaskForecast(task, stages, footprint(method, sum(held)), holds_float64))
    return tasks
