"""Dark Experience Replay++ (Buzzega et al., NeurIPS 2020). It is unrelated to DER."""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from cilbench.methods import (
    Batch,
    LinearHead,
    Method,
    MethodConfig,
    Pool,
    Protocol,
    Range,
    Recipe,
    Replays,
    Stage,
    Task,
    Train,
    register,
)
from cilbench.methods.parts.recipes import MAMMOTH, MAMMOTH_SOURCE, unpublished


class DerppConfig(MethodConfig):
    source: str = MAMMOTH_SOURCE
    learn: Recipe = MAMMOTH
    replay_size: int = Field(default=32, ge=2)
    """Images in each of a step's two replayed batches."""
    alpha: NonNegativeFloat = 0.1
    """Weight of the loss on the stored logits."""
    beta: NonNegativeFloat = 0.5
    """Weight of the cross-entropy on replayed images."""


@register("derpp")
class Derpp(Method[DerppConfig]):
    """Replay exemplars against their labels, and against the logits they once had (Buzzega et al., NeurIPS 2020)."""

    title = "DER++"
    tunable = {"alpha": Range(0.03, 1), "beta": Range(0.1, 2)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> DerppConfig:
        return DerppConfig(**unpublished("derpp", protocol))

    def build(self) -> None:
        super().build()
        self.head = LinearHead(self.feature_dim, self.protocol.classes, like_torch=True)
        self.kept_per_image = self.protocol.classes

    def grow(self, task: Task) -> None:
        """It has every output from the start."""

    def stages(self, task: Task) -> list[Stage]:
        replay = Replays(Pool.EXEMPLARS, self.config.replay_size, count=2)
        return [Train("learn", self.loss, self.config.learn, data=Pool.NEW, replay=replay)]

    def logits(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.kept is not None and batch.epoch is not None
        logits = self.logits(batch.images)
        # Replacing at the n-th visit with a chance of 1 / n leaves the logits of one visit, each as likely as another.
        replaces = torch.rand_like(logits[:, :1]) * (batch.epoch + 1) < 1
        batch.kept.copy_(torch.where(replaces, logits.detach(), batch.kept))
        terms = {"ce": F.cross_entropy(logits, batch.labels)}
        if batch.replayed:
            first, second = batch.replayed
            assert first.kept is not None
            terms["logits"] = self.config.alpha * F.mse_loss(self.logits(first.images), first.kept)
            terms["replay"] = self.config.beta * F.cross_entropy(self.logits(second.images), second.labels)
        return terms

    def classify(self, features: Tensor) -> Tensor:
        return self.head(features)[:, : self.task.classes]
