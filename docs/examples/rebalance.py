"""A two-stage method: rehearse with distillation, then retrain the head alone on balanced data."""

import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
    LinearHead,
    Method,
    MethodConfig,
    Pool,
    Recipe,
    Stage,
    Task,
    Train,
    distillation,
    teacher_of,
)


class RebalanceConfig(MethodConfig):
    learn: Recipe = Recipe(epochs=30, lr=0.02, batch_size=32)
    balance: Recipe = Recipe(epochs=10, lr=0.005, batch_size=32)
    kd_weight: float = 1.0
    """Weight of the distillation loss."""


class Rebalance(Method[RebalanceConfig]):
    def build(self) -> None:
        self.backbone = self.new_backbone()
        self.head = LinearHead(self.backbone.dim)

    def grow(self, task: Task) -> None:
        if not task.is_first:
            self.teacher = teacher_of(nn.Sequential(self.backbone, self.head))
        self.head.add_classes(task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        learn = Train("learn", self.loss, self.config.learn)
        balance = Train("balance", self.loss, self.config.balance, data=Pool.BALANCED_HERDED, trains=[self.head])
        return [learn] if task.is_first else [learn, balance]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        logits = self(batch.images)
        terms = {"ce": F.cross_entropy(logits, batch.labels)}
        if not self.task.is_first:
            terms["kd"] = self.config.kd_weight * distillation(logits, self.teacher(batch.images))
        return terms
