"""FeCAM (Goswami et al., NeurIPS 2023)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
    Fit,
    Method,
    MethodConfig,
    Protocol,
    Recipe,
    Stage,
    Task,
    Train,
    register,
)
from cilbench.methods.parts.heads import CosineHead, by_class, with_rows
from cilbench.methods.parts.mahalanobis import squared_distances, whitener
from cilbench.methods.parts.recipes import DIGITS, DIGITS_SOURCE


class FecamConfig(MethodConfig):
    base: Recipe = Recipe(epochs=200, lr=0.1)
    beta: PositiveFloat = 0.5
    """The power that Tukey's transform raises features to."""
    gamma1: PositiveFloat = 1.0
    """Shrinkage of the diagonal."""
    gamma2: NonNegativeFloat = 1.0
    """Shrinkage of the other entries."""
    shrink_passes: PositiveInt = 2
    """How often shrinkage is applied: twice in the released code, once in the paper."""


@register("fecam")
class Fecam(Method[FecamConfig]):
    """A backbone frozen after the first task, and a Mahalanobis distance per class (Goswami et al., NeurIPS 2023)."""

    title = "FeCAM"
    keeps = "no images"

    @classmethod
    def defaults(cls, protocol: Protocol) -> FecamConfig:
        if protocol.dataset == "digits":
            # A gentler rate keeps the features general enough for the classes that come later.
            return FecamConfig(source=DIGITS_SOURCE, base=DIGITS.but(lr=0.002))
        return FecamConfig(source="published for CIFAR-100 and ImageNet-100")

    def build(self) -> None:
        super().build()
        self.means: Tensor = nn.Buffer(torch.empty(0, self.feature_dim))
        self.whiteners: Tensor = nn.Buffer(torch.empty(0, self.feature_dim, self.feature_dim))

    def grow(self, task: Task) -> None:
        self.head = CosineHead(self.feature_dim, task.classes) if task.is_first else None
        self.means = with_rows(self.means, task.new_classes)
        self.whiteners = with_rows(self.whiteners, task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        statistics = Fit("statistics", self.fit)
        return [Train("base", self.loss, self.config.base), statistics] if self.head else [statistics]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"ce": F.cross_entropy(self(batch.images), batch.labels)}

    def fit(self, features: Tensor, labels: Tensor) -> None:
        config = self.config
        for label, own in by_class(features, labels):
            self.means[label] = own.mean(0)
            self.whiteners[label] = whitener(self.tukey(own), config.gamma1, config.gamma2, config.shrink_passes)

    def tukey(self, features: Tensor) -> Tensor:
        if self.config.beta != 1 and (features < 0).any():
            raise ValueError("Tukey's transform needs features that are not negative: set fecam.beta=1")
        return features**self.config.beta

    def classify(self, features: Tensor) -> Tensor:
        if self.head:  # as released: the first task is scored by the head that trained the backbone
            return self.head(features)
        points, centres = (F.normalize(self.tukey(own), dim=1) for own in (features, self.means))
        return -squared_distances(points, centres, self.whiteners)
