"""FOSTER (Wang et al., ECCV 2022)."""

import copy
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
    Fit,
    FromScratch,
    LinearHead,
    Pool,
    Range,
    Recipe,
    Stage,
    Task,
    Train,
    auxiliary,
    distillation,
    register,
    teacher_of,
    training_only,
)
from cilbench.methods.core.roles import predicting
from cilbench.methods.parts.backbones import Backbone, Branches
from cilbench.methods.parts.linear import LinearConfig, LinearMethod


class FosterConfig(LinearConfig):
    base: Recipe = FromScratch(epochs=200, lr=0.1)
    learn: Recipe = FromScratch(epochs=170, lr=0.1)
    compress: Recipe = FromScratch(epochs=130, lr=0.1, weight_decay=0)
    beta1: float = Field(default=0.96, ge=0, lt=1)
    """How strongly boosting corrects for the classes' sizes."""
    beta2: float = Field(default=0.97, ge=0, lt=1)
    """How strongly compression does."""
    temperature: PositiveFloat = 2.0
    """Temperature of both distillations."""
    scored: Literal["student", "boosted"] = "student"
    """The network that is scored and charged for. The released code scores the boosted one, with two backbones."""


class Boosted(nn.Module):
    """The previous network, frozen, beside a copy of its backbone that learns what it gets wrong."""

    def __init__(self, backbone: Backbone, head: LinearHead, task: Task) -> None:
        super().__init__()
        self.branches = Branches([copy.deepcopy(backbone) for _ in range(2)])
        self.head = copy.deepcopy(head)
        self.head.add_classes(task.new_classes, new_features=backbone.dim)
        self.old_head = teacher_of(head)
        self.extra_head = training_only(LinearHead(backbone.dim, task.classes))
        self.sizes = training_only(nn.Module())
        self.sizes.register_buffer("counts", torch.ones(task.classes))

    def count(self, _: Tensor, labels: Tensor) -> None:
        self.sizes.get_buffer("counts").copy_(labels.bincount())

    def class_weights(self, beta: float) -> Tensor:
        """The inverse of each class's effective number of images, with mean 1."""
        weights = 1 / (1 - beta ** self.sizes.get_buffer("counts"))
        return weights / weights.mean()


@register("foster")
class Foster(LinearMethod[FosterConfig]):
    """Boost the frozen network with a second backbone, then distil both into one (Wang et al., ECCV 2022)."""

    title = "FOSTER"
    first_task = "linear"
    tunable = {"beta1": Range(0.9, 0.99, log=False), "beta2": Range(0.9, 0.99, log=False)}

    @property
    def scores_boosted(self) -> bool:
        return self.config.scored == "boosted" and hasattr(self, "boosted")

    def grow(self, task: Task) -> None:
        if not task.is_first:
            self.boosted = Boosted(self.backbone, self.head, task)
            if self.scores_boosted:
                for part in (self.backbone, self.head):
                    auxiliary(part)
                for part in (*self.boosted.branches, self.boosted.head):
                    predicting(part)  # as copies, they carry the student's mark
            else:
                training_only(self.boosted)
        self.head.add_classes(task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        if task.is_first:
            return super().stages(task)
        boosted = self.boosted
        return [
            Fit("count", boosted.count, data=Pool.NEW_AND_EXEMPLARS),
            Train(
                "learn", self.loss, self.config.learn, trains=[boosted.branches[1], boosted.head, boosted.extra_head]
            ),
            Train("compress", self.compression_loss, self.config.compress, trains=[self.backbone, self.head]),
        ]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        boosted, config = self.boosted, self.config
        old, new = (branch(batch.images) for branch in boosted.branches)
        logits = boosted.head(torch.cat([old, new], dim=1))
        return {
            "ce": F.cross_entropy(logits / boosted.class_weights(config.beta1), batch.labels),
            "extra": F.cross_entropy(boosted.extra_head(new), batch.labels),
            "kd": distillation(logits, boosted.old_head(old), config.temperature),
        }

    def compression_loss(self, batch: Batch) -> dict[str, Tensor]:
        boosted, temperature = self.boosted, self.config.temperature
        # Adding log weights before the softmax weights the teacher's probabilities and renormalises them.
        target = (
            boosted.head(boosted.branches(batch.images)) + temperature * boosted.class_weights(self.config.beta2).log()
        )
        return {"kd": distillation(self.head(self.backbone(batch.images)), target, temperature)}

    @property
    def feature_dim(self) -> int:
        return self.backbone.dim * (2 if self.scores_boosted else 1)

    def herding_features(self, images: Tensor) -> Tensor:
        return self.backbone(images) if self.task.is_first else self.boosted.branches(images)

    def features(self, images: Tensor) -> Tensor:
        return self.herding_features(images) if self.scores_boosted else self.backbone(images)

    def classify(self, features: Tensor) -> Tensor:
        return (self.boosted.head if self.scores_boosted else self.head)(features)
