"""PODNet (Douillard et al., ECCV 2020), in PyCIL's form."""

import math

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from cilbench.methods import (
    Batch,
    FromScratch,
    Method,
    MethodConfig,
    Pool,
    Protocol,
    Range,
    Recipe,
    Stage,
    Task,
    Train,
    register,
    teacher_of,
)
from cilbench.methods.parts.backbones import map_channels, without_last_relu
from cilbench.methods.parts.cosine import GrowingCosineHead, turned_away
from cilbench.methods.parts.recipes import unpublished


class PodnetConfig(MethodConfig):
    source: str = "PyCIL's"
    base: Recipe = FromScratch(epochs=160, lr=0.1)
    learn: Recipe = FromScratch(epochs=160, lr=0.1)
    balance: Recipe = FromScratch(epochs=20, lr=0.005)
    proxies: PositiveInt = 10
    """Rows of the head for each class."""
    maps_weight: NonNegativeFloat = 5.0
    """Weight of the loss on the pooled maps, before the factor sqrt(classes / new classes)."""
    features_weight: NonNegativeFloat = 1.0
    """The same for the features."""


@register("podnet")
class Podnet(Method[PodnetConfig]):
    """Keep every stage's pooled maps, and give each class several proxies (Douillard et al., ECCV 2020)."""

    title = "PODNet"
    tunable = {"maps_weight": Range(0.3, 10), "features_weight": Range(0.1, 10)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> PodnetConfig:
        return PodnetConfig(**unpublished("podnet", protocol))

    def build(self) -> None:
        self.backbone = without_last_relu(self.new_backbone())
        map_channels(self.backbone, self.protocol)  # refuses a backbone that has no maps
        self.head = GrowingCosineHead(self.backbone.dim, self.config.proxies)

    def grow(self, task: Task) -> None:
        if not task.is_first:
            self.teacher = teacher_of(self.backbone)
        self.head.add_classes(task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        if task.is_first:
            return [Train("base", self.loss, self.config.base)]
        balance = Train("balance", self.loss, self.config.balance, data=Pool.BALANCED_HERDED)
        return [Train("learn", self.loss, self.config.learn), balance]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        if self.task.is_first:
            return {"nca": nca(self(batch.images), batch.labels)}
        (before, old_maps), (features, maps) = (net.with_maps(batch.images) for net in (self.teacher, self.backbone))
        gaps = [(pooled(new) - pooled(old)).norm(dim=1).mean() for new, old in zip(maps, old_maps, strict=True)]
        factor = math.sqrt(self.task.classes / self.task.new_classes)
        return {
            "nca": nca(self.head(features), batch.labels),
            "maps": factor * self.config.maps_weight * torch.stack(gaps).mean(),
            "features": factor * self.config.features_weight * turned_away(features, before),
        }


def nca(scores: Tensor, labels: Tensor) -> Tensor:
    """As released: the true class counts as exp(0) among its rivals, and the margin cancels."""
    below_best = scores - scores.max(1, keepdim=True).values
    return (below_best.scatter(1, labels[:, None], 0).logsumexp(1) - below_best.gather(1, labels[:, None])[:, 0]).mean()


def pooled(maps: Tensor) -> Tensor:
    """The squares, summed along each row and along each column, as a unit vector."""
    squares = (maps * maps).permute(0, 2, 3, 1)  # as they lie in memory
    return F.normalize(torch.cat([squares.sum(1), squares.sum(2)], dim=1).flatten(1), dim=1)
