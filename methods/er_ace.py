"""Experience Replay with Asymmetric Cross-Entropy (Caccia et al., ICLR 2022)."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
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


class ErAceConfig(MethodConfig):
    source: str = MAMMOTH_SOURCE
    learn: Recipe = MAMMOTH
    replay_size: int = Field(default=32, ge=2)
    """Images in a step's replayed batch."""
    scale: PositiveFloat = 10.0
    """Multiplies the cosines."""


@register("er-ace")
class ErAce(Method[ErAceConfig]):
    """New images compete only with each other; replay alone ranks them against the old (Caccia et al., ICLR 2022)."""

    title = "ER-ACE"
    tunable = {"scale": Range(3.0, 30)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> ErAceConfig:
        return ErAceConfig(**unpublished("er-ace", protocol))

    def build(self) -> None:
        super().build()
        self.head = nn.Linear(self.feature_dim, self.protocol.classes, bias=False)

    def grow(self, task: Task) -> None:
        """It has every output from the start."""

    def stages(self, task: Task) -> list[Stage]:
        replay = None if task.is_first else Replays(Pool.BALANCED_RANDOM, self.config.replay_size)
        return [Train("learn", self.loss, self.config.learn, data=Pool.NEW, replay=replay)]

    def logits(self, features: Tensor) -> Tensor:
        return self.config.scale * F.linear(F.normalize(features, dim=1), F.normalize(self.head.weight, dim=1))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.logits(self.backbone(batch.images))
        if self.task.is_first:
            return {"ce": F.cross_entropy(logits, batch.labels)}
        (replayed,), outputs = batch.replayed, torch.arange(logits.shape[1], device=logits.device)
        # As released: the last class seen competes even when it is absent.
        competes = (batch.labels[:, None] == outputs).any(0) | (outputs >= self.task.classes - 1)
        return {
            "ce": F.cross_entropy(logits.masked_fill(~competes, -torch.inf), batch.labels),
            "replay": F.cross_entropy(self.logits(self.backbone(replayed.images)), replayed.labels),
        }

    def classify(self, features: Tensor) -> Tensor:
        return self.logits(features)[:, : self.task.classes]
