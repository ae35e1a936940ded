"""Plain rehearsal."""

from torch import Tensor

from cilbench.methods import (
    Batch,
    Recipe,
    register,
)
from cilbench.methods.parts.linear import LinearConfig, LinearMethod
from cilbench.methods.parts.recipes import survey_recipe


class ReplayConfig(LinearConfig):
    learn: Recipe = survey_recipe(70, 30, 50)


@register("replay")
class Replay(LinearMethod[ReplayConfig]):
    """Cross-entropy on the new classes and the exemplars, with no correction for their imbalance."""

    first_task = "linear"

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return self.base_loss(batch)
