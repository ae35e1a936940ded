"""Expandable Subspace Ensemble (Zhou et al., CVPR 2024)."""

from collections.abc import Sequence
from itertools import combinations

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from cilbench.methods import Fit, Method, MethodConfig, Protocol, Range, Recipe, Stage, Task, register, training_only
from cilbench.methods.parts.adapters import Adapted, joined_features, new_adapters
from cilbench.methods.parts.heads import CosineHead, store_class_means
from cilbench.methods.parts.recipes import ADAPTERS, ADAPTERS_ON_IMAGENET_R, released_for_vit


class EaseConfig(MethodConfig):
    learn: Recipe
    bottleneck: PositiveInt = 64
    """Width of an adapter."""
    alpha: NonNegativeFloat = 0.1
    """Weight of a class's mean score under the other tasks' adapters."""


@register("ease")
class Ease(Method[EaseConfig]):
    """A frozen ViT with adapters for each task, and class means under all of them (Zhou et al., CVPR 2024)."""

    title = "EASE"
    keeps = "no images"
    needs_vit = True
    tunable = {"alpha": Range(0.005, 1), "bottleneck": Range(8, 256)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> EaseConfig:
        cifar, imagenet_r = {"learn": ADAPTERS.but(lr=0.025)}, {"learn": ADAPTERS_ON_IMAGENET_R.but(epochs=20)}
        cub = {"learn": ADAPTERS.but(lr=0.008, batch_size=32), "alpha": 0.05}
        return EaseConfig(**released_for_vit("published", protocol, cifar, imagenet_r, cub))

    def build(self) -> None:
        super().build()
        self.adapters = nn.ModuleList()
        self.means: Tensor = nn.Buffer(torch.empty(0, 0, self.backbone.dim))
        """classes x tasks x width"""

    def grow(self, task: Task) -> None:
        self.adapters.append(new_adapters(self.backbone, self.config.bottleneck))
        self.head = training_only(CosineHead(self.backbone.dim, task.new_classes))
        self.means = F.pad(self.means, (0, 0, 0, 1, 0, task.new_classes))

    def stages(self, task: Task) -> list[Stage]:
        learn = Adapted(self.backbone, self.adapters[-1]).training_stage("learn", self.head, self.config.learn, task)
        return [learn, Fit("means", self.fit)]

    @property
    def feature_dim(self) -> int:
        return self.backbone.dim * len(self.adapters)

    def fixed_parts(self) -> Sequence[nn.Module]:
        return [Adapted(self.backbone, adapters) for adapters in self.adapters]

    def features(self, images: Tensor, *fixed: Tensor) -> Tensor:
        return joined_features(self.fixed_parts(), images, fixed)

    def fit(self, features: Tensor, labels: Tensor) -> None:
        store_class_means(self.means, features, labels)
        # A class never met later tasks' adapters. There it gets a mix of the classes that did, by their likeness to it.
        tasks = self.protocol.tasks[: self.task.index + 1]
        for early, late in combinations(tasks, 2):
            lacking, having = self.means[early.old_classes : early.classes], self.means[late.old_classes :]
            likeness = F.normalize(lacking[:, early.index], dim=1) @ F.normalize(having[:, early.index], dim=1).T
            lacking[:, late.index] = likeness.softmax(1) @ having[:, late.index]

    def classify(self, features: Tensor) -> Tensor:
        weights = torch.full_like(self.means[..., :1], self.config.alpha / max(1, self.task.index))
        for task in self.protocol.tasks[: self.task.index + 1]:
            weights[task.old_classes : task.classes, task.index] = 1
        by_task = F.normalize(features.unflatten(1, self.means.shape[1:]), dim=2)
        return F.linear(by_task.flatten(1), (weights * F.normalize(self.means, dim=2)).flatten(1))
