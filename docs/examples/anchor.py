"""Replay with state for each image: exemplars are held to the features that they had when they were new."""

import torch.nn.functional as F
from torch import Tensor

from cilbench.methods import Batch, LinearHead, Method, MethodConfig, Pool, Recipe, Replays, Stage, Task, Train, Visit


class AnchorConfig(MethodConfig):
    learn: Recipe = Recipe(epochs=30, lr=0.02, batch_size=32)


class Anchor(Method[AnchorConfig]):
    def build(self) -> None:
        self.backbone = self.new_backbone()
        self.head = LinearHead(self.backbone.dim)
        self.kept_per_image = self.backbone.dim

    def grow(self, task: Task) -> None:
        self.head.add_classes(task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        learn = Train("learn", self.loss, self.config.learn, replay=Replays(Pool.EXEMPLARS, size=32))
        return [learn, Visit("remember", self.remember, data=Pool.NEW)]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        logits = self(batch.images)
        terms = {"ce": F.cross_entropy(logits, batch.labels)}
        terms["log/accuracy"] = (logits.argmax(1) == batch.labels).float().mean()
        for old in batch.replayed:  # none in the first task
            terms["anchor"] = F.mse_loss(self.backbone(old.images), old.kept)
        return terms

    def remember(self, batch: Batch) -> None:
        batch.kept.copy_(self.backbone(batch.images))
