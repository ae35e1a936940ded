"""FeCAM (Goswami et al., NeurIPS 2023)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cilbench.methods import (
    FromScratch,
    Protocol,
    Range,
    Recipe,
    Task,
    register,
)
from cilbench.methods.parts.frozen import FrozenConfig, FrozenMethod
from cilbench.methods.parts.heads import CosineHead, by_class, with_rows
from cilbench.methods.parts.mahalanobis import squared_distances, whitener
from cilbench.methods.parts.recipes import unpublished


class FecamConfig(FrozenConfig):
    base: Recipe | None = FromScratch(epochs=200, lr=0.1)
    beta: PositiveFloat = 0.5
    """The power that Tukey's transform raises features to."""
    gamma1: PositiveFloat = 1.0
    """Shrinkage of the diagonal."""
    gamma2: NonNegativeFloat = 1.0
    """Shrinkage of the other entries."""
    shrink_passes: PositiveInt = 2
    """How often shrinkage is applied: twice in the released code, once in the paper."""
    normalise_first: bool = False
    """The form for pre-trained features: statistics of unit vectors, whose mean is used as it is."""


@register("fecam")
class Fecam(FrozenMethod[FecamConfig]):
    """A backbone frozen after the first task, and a Mahalanobis distance per class (Goswami et al., NeurIPS 2023)."""

    title = "FeCAM"
    frozen_features = True
    tunable = {"gamma1": Range(0.03, 30), "gamma2": Range(0.0, 3, log=False)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> FecamConfig:
        if protocol.pretrained:
            source = "published for a ViT on CIFAR-100"
            return FecamConfig(source=source, base=None, beta=1, gamma2=0, shrink_passes=1, normalise_first=True)
        if ours := unpublished("fecam", protocol):
            return FecamConfig(**ours)
        return FecamConfig(source="published for CIFAR-100 and ImageNet-100")

    def build(self) -> None:
        super().build()
        self.means: Tensor = nn.Buffer(torch.empty(0, self.feature_dim))
        self.whiteners: Tensor = nn.Buffer(torch.empty(0, self.feature_dim, self.feature_dim))

    def first_head(self, classes: int) -> nn.Module:
        return CosineHead(self.feature_dim, classes)

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.means = with_rows(self.means, task.new_classes)
        self.whiteners = with_rows(self.whiteners, task.new_classes)

    def fit(self, features: Tensor, labels: Tensor) -> None:
        config = self.config
        for label, own in by_class(F.normalize(features, dim=1) if config.normalise_first else features, labels):
            self.means[label] = own.mean(0)
            factor = whitener(self.tukey(own), config.gamma1, config.gamma2, config.shrink_passes)
            self.whiteners[label].copy_(factor.float())

    def tukey(self, features: Tensor) -> Tensor:
        if self.config.beta != 1 and (features < 0).any():
            raise ValueError("Tukey's transform needs features that are not negative: set fecam.beta=1")
        return features**self.config.beta

    def classify(self, features: Tensor) -> Tensor:
        if self.head:  # as released: the first task is scored by the head that trained the backbone
            return self.head(features)
        if self.config.normalise_first:
            points, centres = self.tukey(F.normalize(features, dim=1)), self.tukey(self.means)
        else:
            points, centres = (F.normalize(self.tukey(own), dim=1) for own in (features, self.means))
        return -squared_distances(points, centres, self.whiteners)
