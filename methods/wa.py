"""Weight Aligning (Zhao et al., CVPR 2020)."""

from pydantic import NonNegativeFloat

from cilbench.methods import (
    Recipe,
    Task,
    register,
)
from cilbench.methods.icarl import Icarl, IcarlConfig
from cilbench.methods.parts.recipes import survey_recipe


class WaConfig(IcarlConfig):
    learn: Recipe = survey_recipe(170, 60, 100, 140)
    kd_weight: NonNegativeFloat = 2.0
    """Weight of the distillation loss."""


@register("wa")
class Wa(Icarl):
    """Rehearsal with distillation, then the new classes' weights scaled to match the old (Zhao et al., CVPR 2020)."""

    title = "WA"
    first_task = "linear"
    headline = "head"
    config: WaConfig

    def finish(self, task: Task) -> None:
        if not task.is_first:
            self.head.align(task.old_classes)
