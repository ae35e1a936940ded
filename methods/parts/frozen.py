"""What methods share that keep statistics of a frozen backbone's features, and no images."""

from abc import abstractmethod

import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.methods import Batch, Fit, FromScratch, Method, MethodConfig, Protocol, Recipe, Stage, Task, Train


class FrozenConfig(MethodConfig):
    base: Recipe | None
    """Trains the backbone on the first task. Pre-trained backbones have none, and are used as they are."""


class FrozenMethod[ConfigT: FrozenConfig](Method[ConfigT]):
    keeps = "no images"

    @classmethod
    def pretrained_defaults(cls, protocol: Protocol) -> ConfigT:
        config = cls.defaults(protocol)
        return config.model_copy(update={"base": None}) if isinstance(config.base, FromScratch) else config

    @abstractmethod
    def first_head(self, classes: int) -> nn.Module:
        """The head that trains the backbone. It is gone after the first task."""

    @abstractmethod
    def fit(self, features: Tensor, labels: Tensor) -> None: ...

    def grow(self, task: Task) -> None:
        self.head = self.first_head(task.classes) if task.is_first and self.config.base else None

    def stages(self, task: Task) -> list[Stage]:
        statistics = Fit("statistics", self.fit)
        return [statistics] if self.head is None else [self.first_stage(self.head), statistics]

    def first_stage(self, head: nn.Module) -> Train:
        """What trains before anything is frozen."""
        assert self.config.base
        return Train("base", self.loss, self.config.base)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        assert self.head is not None
        return {"ce": F.cross_entropy(self.head(self.backbone(batch.images)), batch.labels)}
