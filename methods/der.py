"""DER (Yan et al., CVPR 2021), in the form that the CIL survey runs. DSGD and PsHD build on it."""

import copy

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from cilbench.methods import (
    Batch,
    LinearHead,
    Range,
    Recipe,
    Stage,
    Task,
    Train,
    register,
    teacher_of,
    training_only,
)
from cilbench.methods.parts.backbones import Branches
from cilbench.methods.parts.linear import LinearConfig, LinearMethod
from cilbench.methods.parts.losses import new_or_old_cross_entropy
from cilbench.methods.parts.recipes import survey_recipe


class DerConfig(LinearConfig):
    learn: Recipe = survey_recipe(170, 80, 120, 150)
    aux_weight: NonNegativeFloat = 1.0
    """Weight of the auxiliary loss."""


@register("der")
class Der(LinearMethod[DerConfig]):
    """Freeze the old backbones, add one for each task, and classify on all their features (Yan et al., CVPR 2021)."""

    title = "DER"
    first_task = "der"
    tunable = {"aux_weight": Range(0.1, 10)}

    def build(self) -> None:
        first = self.new_backbone()
        self.branches = Branches([first])
        self.dim = first.dim
        self.head = LinearHead(self.dim)

    def grow(self, task: Task) -> None:
        if not task.is_first:
            self.branches.append(copy.deepcopy(self.branches[-1]))
            self.aux_head = training_only(LinearHead(self.dim, task.new_classes + 1))
            if self.distils:
                self.old_head = teacher_of(self.head)
        self.head.add_classes(task.new_classes, new_features=0 if task.is_first else self.dim)

    def stages(self, task: Task) -> list[Stage]:
        if task.is_first:
            return super().stages(task)
        return [Train("learn", self.loss, self.config.learn, trains=[self.branches[-1], self.head, self.aux_head])]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        features = self.features(batch.images)
        logits, old_classes = self.head(features), self.task.old_classes
        aux = new_or_old_cross_entropy(self.aux_head(features[:, -self.dim :]), batch.labels, old_classes)
        terms = {"ce": F.cross_entropy(logits, batch.labels), "aux": self.config.aux_weight * aux}
        if self.distils:
            # The previous network's backbones are the frozen ones, so its logits cost no pass of their own.
            teacher_logits = self.old_head(features[:, : -self.dim].detach())
            terms |= self.distil(logits, teacher_logits, replayed=batch.labels < old_classes)
        return terms

    def distil(self, logits: Tensor, teacher_logits: Tensor, replayed: Tensor) -> dict[str, Tensor]:
        """Further terms, for a subclass that sets `distils`."""
        return {}

    def finish(self, task: Task) -> None:
        if not task.is_first:
            self.head.align(task.old_classes)

    @property
    def feature_dim(self) -> int:
        return self.dim * len(self.branches)

    def features(self, images: Tensor) -> Tensor:
        return self.branches(images)
