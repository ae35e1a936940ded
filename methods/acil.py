"""Analytic class-incremental learning (Zhuang et al., NeurIPS 2022)."""

from torch import Tensor

from cilbench.methods import (
    FromScratch,
    Protocol,
    register,
)
from cilbench.methods.parts.heads import uniform
from cilbench.methods.parts.recipes import unpublished
from cilbench.methods.parts.ridge import RidgeConfig, RidgeMethod


@register("acil")
class Acil(RidgeMethod):
    """The ridge solution on all data so far, kept up without that data (Zhuang et al., NeurIPS 2022)."""

    title = "ACIL"
    frozen_features = True

    @classmethod
    def defaults(cls, protocol: Protocol) -> RidgeConfig:
        if protocol.pretrained:
            return RidgeConfig(source="none published; the ridge is chosen as in RanPAC", width=8192, ridge=None)
        if ours := unpublished("acil", protocol):
            return RidgeConfig(**ours)
        if protocol.has_small_images:
            return RidgeConfig(source="PyCIL's for CIFAR-100", width=8192, ridge=0.1)
        base = FromScratch(epochs=90, lr=0.1, milestones=(30, 60), weight_decay=5e-5)
        return RidgeConfig(source="PyCIL's for ImageNet-1000", base=base, width=16_384, ridge=0.1)

    def draw_projection(self) -> Tensor:
        return uniform(self.feature_dim, self.config.width, bound=self.feature_dim**-0.5)
