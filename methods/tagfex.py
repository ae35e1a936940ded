"""TagFex (Zheng et al., CVPR 2025)."""

from typing import cast

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
    LinearHead,
    Protocol,
    Range,
    Stage,
    Task,
    Train,
    auxiliary,
    register,
    teacher_of,
    training_only,
)
from cilbench.methods.der import Der, DerConfig
from cilbench.methods.parts.backbones import Backbone, map_channels
from cilbench.methods.parts.contrastive import MergeAttention, info_nce
from cilbench.methods.parts.losses import masked_mean, new_or_old_cross_entropy
from cilbench.methods.parts.recipes import fitting_16_gb, unpublished

_HEADS, _FROM_GENERAL, _TRANSFER_TEMPERATURE = 8, 0.05, 2


class TagfexConfig(DerConfig):
    aux_weight: NonNegativeFloat = 2.0
    """Weight of DER's auxiliary loss."""
    contrast_weight: NonNegativeFloat = 1.0
    """Weight of both contrastive losses."""
    kd_weight: NonNegativeFloat = 2.0
    """Further weight of the one against the previous task's network."""
    temperature: PositiveFloat = 0.2
    """Temperature of both."""
    projection: PositiveInt = 1024
    """Outputs of the projector, whose hidden layer has twice as many."""


@register("tagfex")
class Tagfex(Der):
    """DER, whose new branch learns from a general network that is trained without labels (Zheng et al., CVPR 2025)."""

    title = "TagFex"
    tunable = {"aux_weight": Range(0.1, 10), "contrast_weight": Range(0.1, 10), "kd_weight": Range(0.2, 10)}
    config: TagfexConfig

    @classmethod
    def defaults(cls, protocol: Protocol) -> DerConfig:
        config = super().defaults(protocol).model_copy(update={"source": "published"} | unpublished("tagfex", protocol))
        return fitting_16_gb(config, protocol, 64)

    def build(self) -> None:
        super().build()
        self.general, width = auxiliary(self.new_backbone()), self.config.projection
        self.channels = map_channels(self.general, self.protocol)[-1]
        layers = LinearHead(self.dim, 2 * width), nn.ReLU(), LinearHead(2 * width, width)
        self.projector = auxiliary(nn.Sequential(*layers))

    def grow(self, task: Task) -> None:
        super().grow(task)
        if task.is_first:
            return
        for own, general in zip(self.branches[-1].parameters(), self.general.parameters(), strict=True):
            own.lerp_(general, _FROM_GENERAL)
        for module in self.branches[-1].modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_running_stats()
        self.head.weight[: task.old_classes, -self.dim :] = 0
        if task.index == 1:
            self.predictor = auxiliary(LinearHead(self.dim, self.dim))
        self.old_general, self.old_projector = teacher_of(self.general), teacher_of(self.projector)
        self.merge = training_only(MergeAttention(self.channels, _HEADS))
        self.merge_head = training_only(LinearHead(self.channels, task.new_classes))

    def stages(self, task: Task) -> list[Stage]:
        name, recipe = ("base", self.config.base) if task.is_first else ("learn", self.config.learn)
        return [Train(name, self.loss, recipe, freezes=list(self.branches)[:-1], two_views=True)]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.second_view is not None
        config, task = self.config, self.task
        images, labels = torch.cat([batch.images, batch.second_view]), batch.labels.repeat(2)
        # The frozen networks first, while no activations are held.
        target = None if task.is_first else self.old_projector(self.old_general(images))
        old = [branch(images) for branch in list(self.branches)[:-1]]
        general, general_maps = self.general.with_maps(images)
        new, new_maps = cast(Backbone, self.branches[-1]).with_maps(images)
        logits, projected = self.head(torch.cat([*old, new], dim=1)), self.projector(general)
        old_share = task.old_classes / task.classes
        terms = {
            "ce": F.cross_entropy(logits, labels),
            "contrast": config.contrast_weight * (1 - old_share) * info_nce(projected, projected, config.temperature),
        }
        if target is None:
            return terms
        kept = info_nce(self.old_projector(self.predictor(general)), target, config.temperature)
        terms["kd"] = config.contrast_weight * config.kd_weight * old_share * kept
        terms["aux"] = config.aux_weight * new_or_old_cross_entropy(self.aux_head(new), labels, task.old_classes)
        merged = self.merge_head(self.merge(new_maps[-1], general_maps[-1].detach()))
        return terms | self.transfer(merged, logits[:, task.old_classes :], labels - task.old_classes, terms["ce"])

    def transfer(self, merged: Tensor, logits: Tensor, labels: Tensor, ce: Tensor) -> dict[str, Tensor]:
        """On the new classes alone. The merged head teaches the main one in the steps where it is the better."""
        merged_ce = masked_mean(F.cross_entropy(merged, labels.clamp(min=0), reduction="none"), labels >= 0)
        student, teacher = ((own / _TRANSFER_TEMPERATURE).log_softmax(1) for own in (logits, merged.detach()))
        gap = masked_mean((teacher.exp() * (teacher - student)).sum(1), labels >= 0)
        is_better = (merged_ce < ce).to(ce.dtype)
        return {"merged": merged_ce, "transfer": is_better * gap, "log/transferring": is_better}
