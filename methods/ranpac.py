"""RanPAC (McDonnell et al., NeurIPS 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cilbench.methods import Protocol, Range, Recipe, Task, Train, register, training_only
from cilbench.methods.parts.adapters import Adapted, joined_features, new_adapters
from cilbench.methods.parts.heads import CosineHead
from cilbench.methods.parts.recipes import ADAPTERS, ADAPTERS_ON_IMAGENET_R, unpublished
from cilbench.methods.parts.ridge import RidgeConfig, RidgeMethod
from cilbench.methods.parts.vit import require_vit

_BOTTLENECK = 64


class RanPacConfig(RidgeConfig):
    adapters: bool = False
    """Whether the first task trains adapters in the ViT, in place of `base`."""
    adapt: Recipe = ADAPTERS


@register("ranpac")
class RanPac(RidgeMethod):
    """Ridge regression on a Gaussian random expansion of frozen features (McDonnell et al., NeurIPS 2023)."""

    title = "RanPAC"
    frozen_features = True
    config: RanPacConfig

    @classmethod
    def defaults(cls, protocol: Protocol) -> RanPacConfig:
        if protocol.pretrained:
            adapt = ADAPTERS_ON_IMAGENET_R if protocol.facts.family == "ImageNet-100" else ADAPTERS
            source = "as published, but with the first task's adapters only if `adapters` is set"
            return RanPacConfig(source=source, width=10_000, ridge=None, adapt=adapt)
        if ours := unpublished("ranpac", protocol):
            return RanPacConfig(**ours)
        return RanPacConfig(source="none published from scratch; the first task is ACIL's", width=10_000, ridge=None)

    @classmethod
    def search_space(cls, config: RidgeConfig) -> dict[str, Range]:
        unused = "base.lr" if config.settings().get("adapters") else "adapt.lr"
        return {name: values for name, values in super().search_space(config).items() if name != unused}

    def draw_projection(self) -> Tensor:
        return torch.randn(self.feature_dim, self.config.width)

    def build(self) -> None:
        super().build()
        if self.config.adapters:
            require_vit(self.backbone, "ranpac.adapters", self.protocol)
            self.adapters = new_adapters(self.backbone, _BOTTLENECK)

    def grow(self, task: Task) -> None:
        super().grow(task)
        if self.config.adapters and task.is_first:
            self.head = training_only(CosineHead(self.feature_dim, task.classes))

    def first_stage(self, head: nn.Module) -> Train:
        if not self.config.adapters:
            return super().first_stage(head)
        return Adapted(self.backbone, self.adapters).training_stage("adapt", head, self.config.adapt, self.task)

    def fixed_parts(self) -> Sequence[nn.Module]:
        return [Adapted(self.backbone, self.adapters)] if self.config.adapters else []

    def features(self, images: Tensor, *fixed: Tensor) -> Tensor:
        return joined_features(self.fixed_parts() or [self.backbone], images, fixed)
