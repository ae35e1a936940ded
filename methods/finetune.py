"""Fine-tuning, the lower bound."""

from torch import Tensor

from cilbench.methods import (
    Batch,
    Recipe,
    register,
)
from cilbench.methods.parts.linear import LinearConfig, LinearMethod
from cilbench.methods.parts.losses import new_class_cross_entropy
from cilbench.methods.parts.recipes import survey_recipe


class FinetuneConfig(LinearConfig):
    learn: Recipe = survey_recipe(80, 40, 70)


@register("finetune")
class Finetune(LinearMethod[FinetuneConfig]):
    """The lower bound: train on the new classes and do nothing about the old."""

    first_task = "linear"
    keeps = "no images"

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"ce": new_class_cross_entropy(self(batch.images), batch.labels, self.task.old_classes)}
