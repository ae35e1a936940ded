"""One set of adapters in a frozen ViT, held near their values from the previous task."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from cilbench.methods import Batch, LinearHead, Method, MethodConfig, Recipe, Scratch, Stage, Task, Train
from cilbench.methods.parts.vit import blocks_of, embed, encode


class GentleConfig(MethodConfig):
    learn: Recipe = Recipe(epochs=5, lr=0.001, batch_size=32, optimizer="adam", weight_decay=0, schedule="constant")
    hold: float = 0.1
    """Weight of the squared distance from the previous task's adapters."""


class Gentle(Method[GentleConfig]):
    keeps = "no images"
    needs_vit = True

    def build(self) -> None:
        self.backbone = self.new_backbone()
        dim, blocks = self.backbone.dim, blocks_of(self.backbone)
        self.adapters = nn.ModuleList(nn.Sequential(nn.Linear(dim, 8), nn.GELU(), nn.Linear(8, dim)) for _ in blocks)
        for parameter in (parameter for adapter in self.adapters for parameter in adapter[-1].parameters()):
            nn.init.zeros_(parameter)  # so that they start by adding nothing
        self.head = LinearHead(dim)

    def grow(self, task: Task) -> None:
        self.head.add_classes(task.new_classes)
        self.before = Scratch(parameters_to_vector(self.adapters.parameters()))

    def stages(self, task: Task) -> list[Stage]:
        return [Train("learn", self.loss, self.config.learn, trains=[self.adapters, self.head])]

    def features(self, images: Tensor) -> Tensor:
        return encode(self.backbone, embed(self.backbone, images), adapters=self.adapters)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        old = self.task.old_classes
        moved = parameters_to_vector(self.adapters.parameters()) - self.before.values
        return {
            "ce": F.cross_entropy(self(batch.images)[:, old:], batch.labels - old),
            "hold": self.config.hold * (old > 0) * moved.square().sum(),
        }
