"""RanPAC (McDonnell et al., NeurIPS 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cilbench.methods import Fit, Protocol, Range, Recipe, Stage, Task, register, training_only
from cilbench.methods.parts.adapters import Adapted, new_adapters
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
            return RanPacConfig(source="as published", width=10_000, ridge=None, adapt=adapt)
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

    def stages(self, task: Task) -> list[Stage]:
        if not self.config.adapters or self.head is None:
            return super().stages(task)
        adapt = Adapted(self.backbone, self.adapters).training_stage("adapt", self.head, self.config.adapt, task)
        return [adapt, Fit("statistics", self.fit)]

    def fixed_parts(self) -> Sequence[nn.Module]:
        return [Adapted(self.backbone, self.adapters)] if self.config.adapters else []

    def features(self, images: Tensor, adapted: Tensor | None = None) -> Tensor:
        if not self.config.adapters:
            return self.backbone(images)
        return Adapted(self.backbone, self.adapters)(images) if adapted is None else adapted
