"""APER with adapters, once called ADAM (Zhou et al., IJCV 2024)."""

from collections.abc import Sequence

from pydantic import PositiveInt
from torch import Tensor, nn

from cilbench.methods import Protocol, Range, Recipe, Train, register, training_only
from cilbench.methods.parts.adapters import Adapted, joined_features, new_adapters
from cilbench.methods.parts.heads import CosineHead
from cilbench.methods.parts.recipes import ADAPTERS, ADAPTERS_ON_IMAGENET_R, released_for_vit
from cilbench.methods.simplecil import SimpleCil, SimpleCilConfig


class AperConfig(SimpleCilConfig):
    base: Recipe
    bottleneck: PositiveInt = 64
    """Width of an adapter."""


@register("aper")
class Aper(SimpleCil):
    """SimpleCIL on a ViT's features, with and without adapters from the first task (Zhou et al., IJCV 2024)."""

    title = "APER"
    needs_vit = True
    tunable = {"bottleneck": Range(8, 256)}
    config: AperConfig

    @classmethod
    def defaults(cls, protocol: Protocol) -> AperConfig:
        usual = {"base": ADAPTERS}
        return AperConfig(**released_for_vit("LAMDA-PILOT's", protocol, usual, {"base": ADAPTERS_ON_IMAGENET_R}, usual))

    def build(self) -> None:
        super().build()
        self.adapters = new_adapters(self.backbone, self.config.bottleneck)

    def first_head(self, classes: int) -> nn.Module:
        return training_only(CosineHead(self.backbone.dim, classes))

    def first_stage(self, head: nn.Module) -> Train:
        return Adapted(self.backbone, self.adapters).training_stage("base", head, self.config.base, self.task)

    @property
    def feature_dim(self) -> int:
        return 2 * self.backbone.dim

    def fixed_parts(self) -> Sequence[nn.Module]:
        return [self.backbone, Adapted(self.backbone, self.adapters)]

    def features(self, images: Tensor, *fixed: Tensor) -> Tensor:
        return joined_features(self.fixed_parts(), images, fixed)
