"""Joint training, the upper bound."""

import torch.nn.functional as F
from torch import Tensor

from cilbench.methods import (
    Batch,
    LinearHead,
    Method,
    MethodConfig,
    Protocol,
    Recipe,
    Stage,
    Task,
    Train,
    register,
)
from cilbench.methods.parts.recipes import SURVEY_BASE, SURVEY_SOURCE, unpublished


class JointConfig(MethodConfig):
    base: Recipe = SURVEY_BASE


@register("joint")
class Joint(Method[JointConfig]):
    """The upper bound: after every task, a fresh network trained on all the images of all the classes seen."""

    keeps = "all images"

    @classmethod
    def defaults(cls, protocol: Protocol) -> JointConfig:
        if ours := unpublished("joint", protocol):
            return JointConfig(**ours)
        return JointConfig(source=f"the first task's in {SURVEY_SOURCE}")

    def grow(self, task: Task) -> None:
        if not task.is_first:
            self.backbone = self.new_backbone()
        self.head = LinearHead(self.feature_dim, task.classes)

    def stages(self, task: Task) -> list[Stage]:
        return [Train("base", self.loss, self.config.base)]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"ce": F.cross_entropy(self(batch.images), batch.labels)}
