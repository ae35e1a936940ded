"""CREATE (Chen et al., CVPR 2025)."""

from typing import NamedTuple

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
    FromScratch,
    Method,
    MethodConfig,
    Pool,
    Protocol,
    Range,
    Recipe,
    Stage,
    Task,
    Train,
    distillation,
    register,
    teacher_of,
)
from cilbench.methods.parts.autoencoders import AutoEncoders, own_class_similarity
from cilbench.methods.parts.backbones import feature_width
from cilbench.methods.parts.losses import confusion_reduction
from cilbench.methods.parts.recipes import unpublished


class CreateConfig(MethodConfig):
    base: Recipe
    learn: Recipe
    balance: Recipe
    slow_from_task: PositiveInt | None = None
    """From this task on (the first is 0), `learn` runs at a tenth of its rate."""
    latent: PositiveInt = 32
    """Width of each class's latent space."""
    lambda_: NonNegativeFloat = 1.0
    """Weight of the confusion-reduction loss L_CR."""
    beta: NonNegativeFloat = 2.0
    """How fast a sample's extra weight in L_CR fades as its two best scores part."""
    kd_weight: NonNegativeFloat = 1.0
    """Weight of the distillation loss L_KD."""
    temperature: PositiveFloat = 2.0
    """Temperature of L_KD."""


@register("create")
class Create(Method[CreateConfig]):
    """One auto-encoder per class; the best reconstruction names the class (Chen et al., CVPR 2025)."""

    title = "CREATE"
    tunable = {"lambda": Range(0.003, 3), "beta": Range(0.5, 8), "kd_weight": Range(0.1, 10)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> CreateConfig:
        return _defaults(protocol)

    def build(self) -> None:
        self.backbone = self.new_backbone()
        self.head = AutoEncoders(self.backbone.dim, self.config.latent)

    def grow(self, task: Task) -> None:
        if not task.is_first:
            self.teacher = teacher_of(nn.Sequential(self.backbone, self.head))
        self.head.add_classes(task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        config = self.config
        if task.is_first:
            return [Train("base", self.loss, config.base)]
        slow = config.slow_from_task is not None and task.index >= config.slow_from_task
        return [
            Train("learn", self.loss, config.learn.but(lr=config.learn.lr / 10) if slow else config.learn),
            Train(
                "balance",
                self.loss,
                config.balance,
                data=Pool.BALANCED_HERDED,
                trains=[self.head],
                updates_batch_norm=[self.backbone],
            ),
        ]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        features = self.backbone(batch.images)
        latents = self.head.encode(features)
        scores = self.head.score(features, latents)
        similarity = own_class_similarity(latents, batch.labels)
        terms = {
            "ce": F.cross_entropy(scores, batch.labels),
            "cr": config.lambda_ * confusion_reduction(similarity, scores, batch.labels, config.beta),
        }
        if not self.task.is_first:
            softened = distillation(scores, self.teacher(batch.images), config.temperature)
            terms["kd"] = config.kd_weight * config.temperature**2 * softened
        return terms


class _Published(NamedTuple):
    family: str
    base: int
    step: int
    batch_size: int
    learn_lr: float
    slow_from_task: int | None
    beta: float


_PUBLISHED = (
    _Published("CIFAR-100", 0, 10, 128, 0.1, 4, 4),
    _Published("CIFAR-100", 0, 20, 128, 0.01, None, 2),
    _Published("CIFAR-100", 50, 10, 128, 0.01, 2, 2),
    _Published("CIFAR-100", 50, 5, 128, 0.001, None, 2),
    _Published("CUB-200", 0, 20, 128, 0.1, None, 2),
    _Published("CUB-200", 100, 20, 64, 0.1, None, 2),
    _Published("ImageNet-100", 0, 10, 256, 0.1, 3, 5),
    _Published("ImageNet-100", 0, 20, 256, 0.1, 3, 2),
    _Published("ImageNet-100", 50, 10, 128, 0.001, None, 2),
    _Published("ImageNet-100", 50, 5, 128, 0.001, None, 2),
)
_PUBLISHED_SIZES = {"CIFAR-100": (120, 20, 32), "CUB-200": (170, 30, 32), "ImageNet-100": (120, 20, 64)}
"""The epochs of `learn` and of `balance`, and the latent width."""


def _defaults(protocol: Protocol) -> CreateConfig:
    # L_CR grows as 1 / classes while the range of the scores shrinks with the width, so the published lambda = 1,
    # set for 512 features and at least 10 classes, swamps the cross-entropy below either. On validation
    # images 0.025 was as good as any other value there.
    is_narrow = feature_width(protocol) < 512
    lambda_ = 0.025 if is_narrow or protocol.first_classes < 10 else 1.0
    if ours := unpublished("create", protocol):
        return CreateConfig(**ours, lambda_=lambda_)
    cause = "under 512 features" if is_narrow else "under 10 first classes"
    return _published(protocol).departing(f"lambda 0.025 for the published 1 ({cause})", lambda_=lambda_)


def _published(protocol: Protocol) -> CreateConfig:
    row = min(
        (row for row in _PUBLISHED if row.family == protocol.facts.family and bool(row.base) == bool(protocol.base)),
        key=lambda row: abs(row.step - 100 * protocol.step / protocol.classes),
    )
    learn_epochs, balance_epochs, latent = _PUBLISHED_SIZES[row.family]
    return CreateConfig(
        source=f"published for {row.family} B{row.base} Inc{row.step}",
        base=FromScratch(epochs=200, lr=0.1, batch_size=row.batch_size),
        learn=FromScratch(epochs=learn_epochs, lr=row.learn_lr, batch_size=row.batch_size),
        balance=FromScratch(epochs=balance_epochs, lr=0.005, batch_size=row.batch_size),
        slow_from_task=row.slow_from_task,
        latent=latent,
        beta=row.beta,
    )
