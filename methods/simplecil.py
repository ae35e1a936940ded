"""SimpleCIL (Zhou et al., IJCV 2024)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.methods import (
    FromScratch,
    Protocol,
    Recipe,
    Task,
    register,
    training_only,
)
from cilbench.methods.parts.frozen import FrozenConfig, FrozenMethod
from cilbench.methods.parts.heads import CosineHead, store_class_means, with_rows
from cilbench.methods.parts.recipes import unpublished


class SimpleCilConfig(FrozenConfig):
    base: Recipe | None = FromScratch(epochs=200, lr=0.01)


@register("simplecil")
class SimpleCil(FrozenMethod[SimpleCilConfig]):
    """A frozen backbone, and the cosine to each class's mean feature (Zhou et al., IJCV 2024)."""

    title = "SimpleCIL"
    frozen_features = True

    @classmethod
    def defaults(cls, protocol: Protocol) -> SimpleCilConfig:
        if protocol.pretrained:
            return SimpleCilConfig(source="as published: it has no settings")
        if ours := unpublished("simplecil", protocol):
            return SimpleCilConfig(**ours)
        return SimpleCilConfig(source="PyCIL's, for training from scratch")

    def build(self) -> None:
        super().build()
        self.means: Tensor = nn.Buffer(torch.empty(0, self.feature_dim))

    def first_head(self, classes: int) -> nn.Module:
        return training_only(CosineHead(self.feature_dim, classes))

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.means = with_rows(self.means, task.new_classes)

    def fit(self, features: Tensor, labels: Tensor) -> None:
        store_class_means(self.means, features, labels)

    def classify(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features, dim=1), F.normalize(self.means, dim=1))
