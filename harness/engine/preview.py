"""What a run will do and hold, worked out on the meta device: no data, no memory, no training."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cilbench.engine.accounting import footprint, images_held
from cilbench.engine.growth import build, grow
from cilbench.engine.pools import pool_sizes
from cilbench.methods import MethodConfig, Protocol, Recipe, Task, Train
from cilbench.methods.registry import MethodType
from cilbench.protocols.memory import Footprint


@dataclass(frozen=True)
class StagePreview:
    name: str
    images: int
    recipe: Recipe | None


@dataclass(frozen=True)
class TaskPreview:
    task: Task
    stages: list[StagePreview]
    footprint: Footprint


def preview(
    kind: MethodType, config: MethodConfig, protocol: Protocol, class_sizes: Sequence[int], epochs_scale: float = 1
) -> list[TaskPreview]:
    """`class_sizes` counts the training images in the class order."""
    meta = torch.device("meta")
    tasks: list[TaskPreview] = []
    held: list[int] = []
    with torch.random.fork_rng(devices=[]):
        method = build(kind, config, protocol, meta, seed=0)
        for task in protocol.tasks:
            grow(method, task, meta, "float32", seed=0)
            stages = []
            for stage in method.stages(task):
                old, new = pool_sizes(
                    stage.data, held, class_sizes[task.old_classes : task.classes], protocol.exemplars
                )
                recipe = stage.recipe.scaled(epochs_scale) if isinstance(stage, Train) else None
                stages.append(StagePreview(stage.name, sum(old) + sum(new), recipe))
            held = images_held(method, protocol, class_sizes[: task.classes])
            tasks.append(TaskPreview(task, stages, footprint(method, sum(held))))
    return tasks
