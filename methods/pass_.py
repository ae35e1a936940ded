"""PASS (Zhu et al., CVPR 2021)."""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
    Fit,
    FromScratch,
    LinearHead,
    Method,
    MethodConfig,
    Protocol,
    Range,
    Recipe,
    Stage,
    Task,
    Train,
    auxiliary,
    register,
    teacher_of,
)
from cilbench.methods.parts.backbones import set_batch_norm_momentum
from cilbench.methods.parts.heads import by_class, with_rows
from cilbench.methods.parts.recipes import PASS_ADAM, unpublished


class PassConfig(MethodConfig):
    base: Recipe = PASS_ADAM
    learn: Recipe = PASS_ADAM
    temperature: PositiveFloat = 0.1
    """Divides the logits in both cross-entropies."""
    proto_weight: NonNegativeFloat = 10.0
    """Weight of the loss on noisy prototypes."""
    kd_weight: NonNegativeFloat = 10.0
    """Weight of the feature distillation, a norm over the whole batch that grows with its size."""
    batch_norm_momentum: float = Field(default=0.19, gt=0, le=1)
    """After the first task. The released code passes each batch twice at 0.1, which comes to this."""


@register("pass")
class Pass(Method[PassConfig]):
    """Rotations as extra classes, noisy prototypes, and feature distillation (Zhu et al., CVPR 2021)."""

    title = "PASS"
    tunable = {"kd_weight": Range(0.1, 30), "proto_weight": Range(0.1, 30)}
    keeps = "no images"

    @classmethod
    def defaults(cls, protocol: Protocol) -> PassConfig:
        if ours := unpublished("pass", protocol):
            return PassConfig(**ours)
        if protocol.has_small_images:
            return PassConfig(source="published for CIFAR-100")
        return PassConfig(
            source="published for ImageNet-100",
            base=FromScratch(epochs=160, lr=0.1, batch_size=64, milestones=(80, 120, 150)),
            learn=FromScratch.like(PASS_ADAM, epochs=100),
            temperature=1,
            batch_norm_momentum=0.1,
        )

    def build(self) -> None:
        super().build()
        self.head = LinearHead(self.feature_dim, like_torch=True)
        self.rotation_head = auxiliary(LinearHead(self.feature_dim, like_torch=True))
        self.prototypes: Tensor = nn.Buffer(torch.empty(0, self.feature_dim))
        self.radius: Tensor = nn.Buffer(torch.zeros(()))

    def grow(self, task: Task) -> None:
        if not task.is_first:
            self.teacher = teacher_of(self.backbone)
            set_batch_norm_momentum(self.backbone, self.config.batch_norm_momentum)
        self.head.add_classes(task.new_classes)
        self.rotation_head.add_classes(3 * task.new_classes)
        self.prototypes = with_rows(self.prototypes, task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        name, recipe = ("base", self.config.base) if task.is_first else ("learn", self.config.learn)
        return [Train(name, self.loss, recipe), Fit("prototypes", self.fit, augmented=True)]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        images, labels = with_rotations(batch)
        before = None if self.task.is_first else self.teacher(images)  # first, while no activations are held
        features = self.backbone(images)
        terms = {"ce": self.cross_entropy(features, labels)}
        if before is not None:
            drawn = torch.randint(self.task.old_classes, (config.learn.batch_size,), device=labels.device)
            centres = self.prototypes[drawn]
            noisy = centres + self.radius * torch.randn_like(centres)
            terms["proto"] = config.proto_weight * self.cross_entropy(noisy, 4 * drawn)
            terms["kd"] = config.kd_weight * torch.dist(features, before)
        return terms

    def cross_entropy(self, features: Tensor, labels: Tensor) -> Tensor:
        """Over all rotations of all classes; output 4c + k is class c turned k times."""
        logits = torch.cat([self.head(features)[:, :, None], self.rotation_head(features).unflatten(1, (-1, 3))], dim=2)
        return F.cross_entropy(logits.flatten(1) / self.config.temperature, labels)

    def fit(self, features: Tensor, labels: Tensor) -> None:
        classes = by_class(features, labels)
        for label, own in classes:
            self.prototypes[label] = own.mean(0)
        if self.task.is_first:
            variances = [own.var(0).mean() for _, own in classes if len(own) > 1]
            if not variances:
                raise ValueError("PASS needs a class with two images in the first task, to measure its radius")
            self.radius.copy_(torch.stack(variances).mean().sqrt())


def with_rotations(batch: Batch) -> tuple[Tensor, Tensor]:
    """Each image turned 0 to 3 times anticlockwise, every turn with a label of its own."""
    pixels = batch.images.permute(0, 2, 3, 1)  # stacked in this order, the result is channels-last
    images = torch.stack([pixels.rot90(turns, (1, 2)) for turns in range(4)], dim=1).flatten(0, 1)
    labels = 4 * batch.labels[:, None] + torch.arange(4, device=batch.labels.device)
    return images.permute(0, 3, 1, 2), labels.flatten()
