"""MEMO (Zhou et al., ICLR 2023)."""

import torch
from torch import Tensor

from cilbench.methods import (
    FromScratch,
    LinearHead,
    Protocol,
    Recipe,
    Stage,
    Task,
    Train,
    register,
)
from cilbench.methods.der import Der, DerConfig
from cilbench.methods.parts.backbones import Branches
from cilbench.methods.parts.recipes import survey_recipe
from cilbench.protocols.errors import UsageError


class MemoConfig(DerConfig):
    base: Recipe = FromScratch(epochs=200, lr=0.1)
    learn: Recipe = survey_recipe(170)
    trains_trunk: bool = True
    """Whether the shared layers keep training after the first task."""


class Fork(Branches):
    """Stands in for the last stage. Its copies' outputs follow each other in the batch, so later layers serve all."""

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([branch(maps) for branch in self])


@register("memo")
class Memo(Der):
    """DER with the shallow layers shared: only the last stage is copied for each task (Zhou et al., ICLR 2023)."""

    title = "MEMO"
    config: MemoConfig

    @classmethod
    def defaults(cls, protocol: Protocol) -> DerConfig:
        return super().defaults(protocol).model_copy(update={"trains_trunk": 2 * protocol.base < protocol.classes})

    def build(self) -> None:
        self.backbone = backbone = self.new_backbone()
        if not backbone.last_stage:
            raise UsageError(f"memo cannot tell where the last stage of {self.protocol.backbone} begins")
        fork = Fork([backbone.layers.get_submodule(backbone.last_stage)])
        backbone.layers.set_submodule(backbone.last_stage, fork)
        vars(self)["branches"] = fork  # a second name for it, not a second place in the state
        self.dim = backbone.dim
        self.head = LinearHead(self.dim)

    def stages(self, task: Task) -> list[Stage]:
        if task.is_first or not self.config.trains_trunk:
            return super().stages(task)
        return [Train("learn", self.loss, self.config.learn, freezes=list(self.branches)[:-1])]

    def features(self, images: Tensor) -> Tensor:
        return torch.cat(self.backbone(images).split(len(images)), dim=1)
