"""What a run will do and hold, worked out on the meta device: no data, no memory, no training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cilbench.engine.accounting import exemplar_bytes, footprint, images_held
from cilbench.engine.conditions import Conditions
from cilbench.engine.growth import Network, build, grow
from cilbench.engine.pools import pool_sizes
from cilbench.methods import Drawn, Method, MethodConfig, Pool, Protocol, Recipe, Stage, Task, Train
from cilbench.methods.core.registry import MethodType
from cilbench.planning.peaks import estimated_peak
from cilbench.protocols.errors import UsageError
from cilbench.protocols.memory import Footprint
from cilbench.records.record import Precision


@dataclass(frozen=True)
class StageForecast:
    name: str
    pools: tuple[Pool, ...]
    """Its own, and that of its replay."""
    images: int
    recipe: Recipe | None
    peak_bytes: int | None = None


@dataclass(frozen=True)
class TaskForecast:
    task: Task
    stages: list[StageForecast]
    footprint: Footprint
    holds_float64: bool
    bytes_per_exemplar: int

    @property
    def is_balanced(self) -> bool:
        """Whether the exemplar rule decides which new images one of its stages reads."""
        return any({Pool.BALANCED_HERDED, Pool.BALANCED_RANDOM} & {*stage.pools} for stage in self.stages)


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
            new = class_sizes[task.old_classes : task.classes]
            stages = [_stage(method, stage, held, new, epochs_scale, peaks_in) for stage in method.stages(task)]
            held = images_held(method, protocol, class_sizes[: task.classes])
            holds_float64 = any(tensor.dtype == torch.float64 for tensor in method.state_dict().values())
            tasks.append(
                TaskForecast(task, stages, footprint(method, sum(held)), holds_float64, exemplar_bytes(method))
            )
    return tasks


def _stage(
    method: Method[Any], stage: Stage, held: Sequence[int], new: Sequence[int], scale: float, peaks_in: Precision | None
) -> StageForecast:
    pools: tuple[Pool, ...] = ()
    if isinstance(stage.data, Drawn):
        images = stage.data.count
    else:
        pools = (stage.data, stage.replay.pool) if isinstance(stage, Train) and stage.replay else (stage.data,)
        images, *_ = [sum(map(sum, pool_sizes(pool, held, new, method.protocol.exemplars))) for pool in pools]
    if not images:
        place = f"stage '{stage.name}' of task {method.task.index + 1}"
        raise UsageError(f"{method.name} has no images for {place}: {stage.data} is empty there")
    if not isinstance(stage, Train):
        return StageForecast(stage.name, pools, images, None)
    peak = peaks_in and estimated_peak(method, stage, images, peaks_in)
    return StageForecast(stage.name, pools, images, stage.recipe.scaled(scale), peak)
