"""iCaRL (Rebuffi et al., CVPR 2017)."""

from typing import ClassVar, Literal

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from cilbench.methods import (
    Batch,
    Range,
    Recipe,
    distillation,
    register,
)
from cilbench.methods.parts.linear import LinearConfig, LinearMethod
from cilbench.methods.parts.recipes import survey_recipe


class IcarlConfig(LinearConfig):
    learn: Recipe = survey_recipe(170, 80, 120)
    kd_weight: NonNegativeFloat = 1.0
    """Weight of the distillation loss."""
    temperature: PositiveFloat = 2.0
    """Temperature of the distillation loss."""


@register("icarl")
class Icarl(LinearMethod[IcarlConfig]):
    """Rehearsal with distillation, scored by the nearest mean of exemplars (Rebuffi et al., CVPR 2017)."""

    title = "iCaRL"
    first_task = "linear"
    tunable = {"kd_weight": Range(0.1, 10)}
    headline: ClassVar[Literal["head", "nme"]] = "nme"
    distils = True

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return self.terms(self(batch.images), batch)

    def terms(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        terms = {"ce": F.cross_entropy(logits, batch.labels)}
        if not self.task.is_first:
            terms["kd"] = self.config.kd_weight * distillation(
                logits, self.teacher(batch.images), self.config.temperature
            )
        return terms
