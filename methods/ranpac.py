"""RanPAC (McDonnell et al., NeurIPS 2023), without its adapters."""

import torch
from torch import Tensor

from cilbench.methods import (
    Protocol,
    register,
)
from cilbench.methods.parts.recipes import unpublished
from cilbench.methods.parts.ridge import RidgeConfig, RidgeMethod


@register("ranpac")
class RanPac(RidgeMethod):
    """Ridge regression on a Gaussian random expansion of frozen features (McDonnell et al., NeurIPS 2023)."""

    title = "RanPAC"
    frozen_features = True

    @classmethod
    def defaults(cls, protocol: Protocol) -> RidgeConfig:
        if protocol.pretrained:
            return RidgeConfig(source="as published, without adapters", width=10_000, ridge=None)
        if ours := unpublished("ranpac", protocol):
            return RidgeConfig(**ours)
        return RidgeConfig(source="none published from scratch; the first task is ACIL's", width=10_000, ridge=None)

    def draw_projection(self) -> Tensor:
        return torch.randn(self.feature_dim, self.config.width)
