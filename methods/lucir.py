"""LUCIR, also called UCIR (Hou et al., CVPR 2019)."""

import math

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from cilbench.methods import (
    Batch,
    Fit,
    FromScratch,
    Method,
    MethodConfig,
    Protocol,
    Range,
    Recipe,
    Stage,
    Task,
    Train,
    register,
    teacher_of,
)
from cilbench.methods.parts.backbones import without_last_relu
from cilbench.methods.parts.cosine import GrowingCosineHead, turned_away
from cilbench.methods.parts.heads import by_class
from cilbench.methods.parts.losses import masked_mean
from cilbench.methods.parts.recipes import unpublished

_CIFAR = FromScratch(epochs=160, lr=0.1, milestones=(80, 120))
_IMAGENET = FromScratch(epochs=90, lr=0.1, milestones=(30, 60), weight_decay=1e-4)


class LucirConfig(MethodConfig):
    base: Recipe = _CIFAR
    learn: Recipe = _CIFAR
    lambda_: NonNegativeFloat = 5.0
    """Weight of the feature loss, before the factor sqrt(old classes / new classes)."""
    margin: NonNegativeFloat = 0.5
    """By how much an old image's own cosine should exceed the new classes'."""
    rivals: PositiveInt = 2
    """How many of the nearest new classes the margin holds against."""


@register("lucir")
class Lucir(Method[LucirConfig]):
    """A cosine head, features that keep their direction, and a margin against new classes (Hou et al., CVPR 2019)."""

    title = "LUCIR"
    tunable = {"lambda": Range(0.5, 30), "margin": Range(0.1, 0.9, log=False)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> LucirConfig:
        if ours := unpublished("lucir", protocol):
            return LucirConfig(**ours)
        if protocol.has_small_images:
            return LucirConfig(source="published for CIFAR-100")
        return LucirConfig(source="published for ImageNet-100", base=_IMAGENET, learn=_IMAGENET, lambda_=10)

    def build(self) -> None:
        self.backbone = without_last_relu(self.new_backbone())
        self.head = GrowingCosineHead(self.backbone.dim)

    def grow(self, task: Task) -> None:
        if not task.is_first:
            self.teacher = teacher_of(self.backbone)
        self.head.add_classes(task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        if task.is_first:
            return [Train("base", self.loss, self.config.base)]
        return [Fit("imprint", self.imprint), Train("learn", self.loss, self.config.learn)]

    def imprint(self, features: Tensor, labels: Tensor) -> None:
        length = self.head.old.norm(dim=1).mean()
        for label, own in by_class(F.normalize(features, dim=1), labels):
            self.head.new[label - self.task.old_classes] = length * F.normalize(own.mean(0), dim=0)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        config, task, features = self.config, self.task, self.backbone(batch.images)
        cosines = self.head.cosines(features)
        terms = {"ce": F.cross_entropy(self.head.scale * cosines, batch.labels)}
        if not task.is_first:
            weight = config.lambda_ * math.sqrt(task.old_classes / task.new_classes)
            terms["features"] = weight * turned_away(features, self.teacher(batch.images))
            rivals = cosines[:, task.old_classes :].topk(min(config.rivals, task.new_classes)).values
            shortfall = (config.margin + rivals - cosines.gather(1, batch.labels[:, None])).clamp(min=0)
            terms["margin"] = masked_mean(shortfall.mean(1), batch.labels < task.old_classes)
        return terms
