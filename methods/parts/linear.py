"""What the classic baselines share: a growing linear head, and plain cross-entropy in the first task."""

from abc import abstractmethod
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
    FromScratch,
    LinearHead,
    Method,
    MethodConfig,
    Protocol,
    Recipe,
    Stage,
    Task,
    Train,
    teacher_of,
)
from cilbench.methods.parts.recipes import SURVEY_BASE, SURVEY_SOURCE, unpublished


class LinearConfig(MethodConfig):
    base: Recipe = SURVEY_BASE
    learn: Recipe


class LinearMethod[ConfigT: LinearConfig](Method[ConfigT]):
    """A subclass gives the loss of the later tasks."""

    distils = False
    """Whether `self.teacher` holds the previous task's network."""

    @classmethod
    def defaults(cls, protocol: Protocol) -> ConfigT:
        fields = cls.config_type.model_fields.items()
        # What an author's subclass has written out stays as it is.
        ours = [name for name, field in fields if isinstance(field.default, FromScratch) or field.is_required()]
        values = {name: value for name, value in unpublished("linear", protocol).items() if name in ("source", *ours)}
        return cast(ConfigT, cls.config_type.model_validate({"source": SURVEY_SOURCE} | values))

    def build(self) -> None:
        super().build()
        self.head = LinearHead(self.feature_dim)

    def grow(self, task: Task) -> None:
        if self.distils and not task.is_first:
            self.teacher = teacher_of(nn.Sequential(self.backbone, self.head))
        self.head.add_classes(task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        if task.is_first:
            return [Train("base", self.base_loss, self.config.base)]
        return [Train("learn", self.loss, self.config.learn)]

    def base_loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"ce": F.cross_entropy(self(batch.images), batch.labels)}

    @abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]: ...
