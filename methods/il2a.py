"""IL2A (Zhu et al., NeurIPS 2021), in PyCIL's form."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
    Fit,
    LinearHead,
    Method,
    MethodConfig,
    Protocol,
    Range,
    Recipe,
    Stage,
    Task,
    Train,
    register,
    teacher_of,
    training_only,
)
from cilbench.methods.parts.backbones import set_batch_norm_momentum
from cilbench.methods.parts.heads import by_class, with_rows
from cilbench.methods.parts.losses import masked_mean
from cilbench.methods.parts.recipes import PASS_ADAM, fitting_16_gb, unpublished


class Il2aConfig(MethodConfig):
    source: str = "PyCIL's, for CIFAR-100"
    base: Recipe = PASS_ADAM
    learn: Recipe = PASS_ADAM
    mixes: NonNegativeInt = 4
    """How often each image is mixed with another of its batch."""
    temperature: PositiveFloat = 0.1
    """Divides the logits in both cross-entropies."""
    spread: NonNegativeFloat = 2.5
    """Multiplies the old classes' covariances."""
    proto_weight: NonNegativeFloat = 10.0
    """Weight of the loss on the old classes' distributions."""
    kd_weight: NonNegativeFloat = 10.0
    """Weight of the feature distillation, a norm over the whole batch that grows with its size."""
    batch_norm_momentum: float = Field(default=0.19, gt=0, le=1)
    """After the first task. The released code passes each batch twice at 0.1, which comes to this."""


@register("il2a")
class Il2a(Method[Il2aConfig]):
    """Mixed pairs as extra classes, and old classes replayed as Gaussians (Zhu et al., NeurIPS 2021)."""

    title = "IL2A"
    tunable = {"kd_weight": Range(0.1, 30), "proto_weight": Range(0.1, 30), "spread": Range(0.1, 10)}
    keeps = "no images"

    @classmethod
    def defaults(cls, protocol: Protocol) -> Il2aConfig:
        return fitting_16_gb(Il2aConfig(**unpublished("il2a", protocol)), protocol, 48)

    def build(self) -> None:
        super().build()
        self.head = LinearHead(self.feature_dim)
        self.means: Tensor = nn.Buffer(torch.empty(0, self.feature_dim))
        self.covariances: Tensor = nn.Buffer(torch.empty(0, self.feature_dim, self.feature_dim))

    def grow(self, task: Task) -> None:
        if not task.is_first:
            self.teacher = teacher_of(self.backbone)
            set_batch_norm_momentum(self.backbone, self.config.batch_norm_momentum)
        self.head.add_classes(task.new_classes)
        self.pair_head = training_only(LinearHead(self.feature_dim, math.comb(task.new_classes, 2)))
        self.means = with_rows(self.means, task.new_classes)
        self.covariances = with_rows(self.covariances, task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        name, recipe = ("base", self.config.base) if task.is_first else ("learn", self.config.learn)
        return [Train(name, self.loss, recipe), Fit("statistics", self.fit)]

    def with_mixes(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Images, labels, and which of them count: a mix within one class does not."""
        mixes, labels, device = self.config.mixes, batch.labels, batch.labels.device
        partners = torch.rand(mixes, len(labels), device=device).argsort(1)
        # The median of 39 uniform draws follows Beta(20, 20).
        shares = torch.rand(*partners.shape, 1, 1, 1, 39, device=device).sort().values[..., 19]
        pixels = batch.images.permute(0, 2, 3, 1)  # joined in this order, the result is channels-last
        mixed = pixels[partners].lerp(pixels, torch.where((shares - 0.5).abs() > 0.1, 0.5, shares))
        low, high = (pick(labels, labels[partners]) - self.task.old_classes for pick in (torch.minimum, torch.maximum))
        pairs = torch.where(low < high, self.task.classes + high * (high - 1) // 2 + low, labels)
        counts = F.pad((low < high).flatten(), (len(labels), 0), value=True)
        return torch.cat([pixels, *mixed]).permute(0, 3, 1, 2), torch.cat([labels, *pairs]), counts

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        images, labels, counts = self.with_mixes(batch)
        before = None if self.task.is_first else self.teacher(images)  # first, while no activations are held
        features = self.backbone(images)
        logits = torch.cat([self.head(features), self.pair_head(features)], dim=1) / config.temperature
        terms = {"ce": masked_mean(F.cross_entropy(logits, labels, reduction="none"), counts)}
        if before is not None:
            drawn = torch.randint(self.task.old_classes, (config.learn.batch_size,), device=labels.device)
            terms["proto"] = config.proto_weight * F.cross_entropy(
                self.spread_logits(drawn) / config.temperature, drawn
            )
            terms["kd"] = config.kd_weight * ((features - before) * counts[:, None]).norm()
        return terms

    def spread_logits(self, classes: Tensor) -> Tensor:
        """The logits of those classes' means, each raised by what the class's spread could add to it."""
        gaps = self.head.weight - self.head.weight[classes, None]
        return self.head(self.means[classes]) + self.config.spread / 2 * (gaps @ self.covariances[classes] * gaps).sum(
            2
        )

    def fit(self, features: Tensor, labels: Tensor) -> None:
        for label, own in by_class(features, labels):
            self.means[label] = own.mean(0)
            self.covariances[label] = own.T.cov(correction=int(len(own) > 1))
