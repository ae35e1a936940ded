"""AdaptFormer's adapters, as APER, EASE and RanPAC train them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.methods import Batch, Recipe, Task, Train
from cilbench.methods.core.backbone import Backbone
from cilbench.methods.parts.vit import blocks_of, embed, encode


class Adapter(nn.Module):
    """A bottleneck that starts by adding nothing."""

    def __init__(self, width: int, bottleneck: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, bottleneck), nn.Linear(bottleneck, width)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        return 0.1 * self.up(F.dropout(self.down(tokens).relu(), 0.1, self.training))


def new_adapters(backbone: Backbone, bottleneck: int) -> nn.ModuleList:
    return nn.ModuleList(Adapter(backbone.dim, bottleneck) for _ in blocks_of(backbone))


class Adapted(nn.Module):
    """A view of the ViT with one set of adapters. Make it where it is needed: as an attribute it would be saved too."""

    def __init__(self, backbone: Backbone, adapters: nn.Module) -> None:
        super().__init__()
        self.backbone, self.adapters = backbone, adapters

    def forward(self, images: Tensor) -> Tensor:
        return encode(self.backbone, embed(self.backbone, images), adapters=list(self.adapters.children()))

    def training_stage(self, name: str, head: nn.Module, recipe: Recipe, task: Task) -> Train:
        """Trains the adapters with a head for the task's own classes."""

        def loss(batch: Batch) -> dict[str, Tensor]:
            return {"ce": F.cross_entropy(head(self(batch.images)), batch.labels - task.old_classes)}

        return Train(name, loss, recipe, trains=[self.adapters, head])


def joined_features(parts: Sequence[nn.Module], images: Tensor, known: Sequence[Tensor]) -> Tensor:
    """The outputs of a method's `fixed_parts` side by side, computed unless the engine has handed them over."""
    return torch.cat(list(known or (part(images) for part in parts)), dim=1)
