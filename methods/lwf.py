"""Learning without Forgetting (Li and Hoiem, ECCV 2016)."""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from cilbench.methods import (
    Batch,
    FromScratch,
    Range,
    Recipe,
    distillation,
    register,
)
from cilbench.methods.parts.linear import LinearConfig, LinearMethod
from cilbench.methods.parts.losses import new_class_cross_entropy
from cilbench.methods.parts.recipes import SURVEY_BASE, survey_recipe


class LwfConfig(LinearConfig):
    base: Recipe = FromScratch.like(SURVEY_BASE, milestones=(60, 120, 160))
    learn: Recipe = survey_recipe(250, 60, 120, 180, 220)
    kd_weight: NonNegativeFloat = 3.0
    """Weight of the distillation loss."""
    temperature: PositiveFloat = 2.0
    """Temperature of the distillation loss."""


@register("lwf")
class Lwf(LinearMethod[LwfConfig]):
    """Keep the previous network's outputs on the new images (Li and Hoiem, ECCV 2016)."""

    title = "LwF"
    first_task = "linear"
    tunable = {"kd_weight": Range(0.1, 10)}
    keeps = "no images"
    distils = True

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        logits = self(batch.images)
        return {
            "ce": new_class_cross_entropy(logits, batch.labels, self.task.old_classes),
            "kd": self.config.kd_weight * distillation(logits, self.teacher(batch.images), self.config.temperature),
        }
