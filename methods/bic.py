"""Bias Correction (Wu et al., CVPR 2019)."""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from cilbench.methods import Batch, Fit, Pool, Range, Recipe, Stage, Task, Train, distillation, register, teacher_of
from cilbench.methods.parts.linear import LinearConfig, LinearMethod
from cilbench.methods.parts.recipes import survey_recipe

_SOLVER_STEPS = 100


class BicConfig(LinearConfig):
    base: Recipe = survey_recipe(170, 60, 100, 140)
    learn: Recipe = survey_recipe(170, 60, 100, 140)
    temperature: PositiveFloat = 2.0
    """Temperature of the distillation loss."""
    shift_penalty: NonNegativeFloat = 0.05
    """Weight of beta squared when the correction is fitted."""


class Correction(nn.Module):
    """Alpha times the newest classes' logits, plus beta."""

    def __init__(self, old_classes: int) -> None:
        super().__init__()
        self.old_classes = old_classes
        self.pair: Tensor = nn.Buffer(torch.tensor([1.0, 0.0]))

    def forward(self, logits: Tensor, pair: Tensor | None = None) -> Tensor:
        alpha, beta = self.pair if pair is None else pair
        return torch.cat([logits[:, : self.old_classes], alpha * logits[:, self.old_classes :] + beta], dim=1)


@register("bic")
class Bic(LinearMethod[BicConfig]):
    """Rehearsal with distillation; held-out images then rescale the new classes' logits (Wu et al., CVPR 2019)."""

    title = "BiC"
    tunable = {"temperature": Range(1.0, 8), "shift_penalty": Range(0.005, 0.5)}
    correction: Correction

    def grow(self, task: Task) -> None:
        if not task.is_first:
            self.teacher = teacher_of(nn.Sequential(self.backbone, self.head, self.correction))
        super().grow(task)
        self.correction = Correction(task.old_classes)

    def stages(self, task: Task) -> list[Stage]:
        if task.is_first:
            return super().stages(task)
        learn = Train("learn", self.loss, self.config.learn, data=Pool.NOT_HELD_OUT)
        return [learn, Fit("correct", self.correct, data=Pool.HELD_OUT)]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        logits, old_share = self.head(self.backbone(batch.images)), self.task.old_classes / self.task.classes
        return {
            "ce": (1 - old_share) * F.cross_entropy(logits, batch.labels),
            "kd": old_share * distillation(logits, self.teacher(batch.images), self.config.temperature),
        }

    def correction_loss(self, pair: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.correction(logits, pair), labels) + self.config.shift_penalty * pair[1] ** 2

    def correct(self, features: Tensor, labels: Tensor) -> None:
        from scipy.optimize import minimize  # slow to import

        held_out = self.head(features).cpu().double(), labels.cpu()

        def loss_and_slope(pair: np.ndarray) -> tuple[float, np.ndarray]:
            slope, loss = torch.func.grad_and_value(self.correction_loss)(torch.tensor(pair), *held_out)
            return loss.item(), slope.numpy()

        found = minimize(loss_and_slope, [1, 0], jac=True, method="BFGS", options={"maxiter": _SOLVER_STEPS})
        self.correction.pair.copy_(torch.tensor(found.x).float())

    def classify(self, features: Tensor) -> Tensor:
        return self.correction(self.head(features))
