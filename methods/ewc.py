"""Elastic Weight Consolidation (Kirkpatrick et al., PNAS 2017), in PyCIL's form."""

from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from cilbench.methods import Batch, Range, Recipe, Scratch, Stage, Task, Visit, register
from cilbench.methods.parts.heads import with_rows
from cilbench.methods.parts.linear import LinearConfig, LinearMethod
from cilbench.methods.parts.losses import new_class_cross_entropy
from cilbench.methods.parts.recipes import survey_recipe


class EwcConfig(LinearConfig):
    learn: Recipe = survey_recipe(180, 70, 120, 150)
    lambda_: NonNegativeFloat = 1000.0
    """Weight of the penalty."""
    cap: PositiveFloat = 1e-4
    """The most importance that one task gives a weight."""
    importance_batch: int = Field(default=128, ge=2)
    """The images whose mean gradient is squared. Importances shrink as it grows."""


@register("ewc")
class Ewc(LinearMethod[EwcConfig]):
    """Hold each weight near its old value, the more so the more it mattered (Kirkpatrick et al., PNAS 2017)."""

    title = "EWC"
    tunable = {"lambda": Range(10.0, 100_000)}
    keeps = "no images"

    def build(self) -> None:
        super().build()
        self.importance: Tensor = nn.Buffer(torch.empty(0))

    def grow(self, task: Task) -> None:
        self.anchor = Scratch(flat(self.weights()))
        super().grow(task)
        self.importance = with_rows(self.importance, len(flat(self.weights())) - len(self.importance))
        self.squares, self.batches = Scratch(torch.zeros_like(self.importance)), Scratch(torch.zeros(()))

    def weights(self) -> list[Tensor]:
        return [*self.backbone.parameters(), self.head.weight, self.head.bias]

    def stages(self, task: Task) -> list[Stage]:
        return [*super().stages(task), Visit("importance", self.weigh, self.config.importance_batch, gradients=True)]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        anchor = self.anchor.values
        moved = flat(self.weights())[: len(anchor)] - anchor
        return {
            "ce": new_class_cross_entropy(self(batch.images), batch.labels, self.task.old_classes),
            "penalty": self.config.lambda_ / 2 * (self.importance[: len(anchor)] * moved.square()).sum(),
        }

    def weigh(self, batch: Batch) -> None:
        self.base_loss(batch)["ce"].backward()
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.weights()]
        self.squares.values += flat(gradients).square()
        self.batches.values += 1

    def finish(self, task: Task) -> None:
        importance = (self.squares.values / self.batches.values).clamp(max=self.config.cap)
        old = len(self.anchor.values)
        importance[:old] = importance[:old].lerp(self.importance[:old], task.old_classes / task.classes)
        self.importance.copy_(importance)


def flat(tensors: Sequence[Tensor]) -> Tensor:
    """The last two are the head's. They come class by class, so that new classes only add to the end."""
    *backbone, weight, bias = tensors
    return torch.cat([part.flatten() for part in (*backbone, torch.cat([weight, bias[:, None]], dim=1))])
