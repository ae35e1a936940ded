"""Self-Sustaining Representation Expansion (Zhu et al., CVPR 2022)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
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
    register,
    teacher_of,
    training_only,
)
from cilbench.methods.parts.backbones import BasicBlock, ConvNorm
from cilbench.methods.parts.heads import store_class_means, with_rows
from cilbench.methods.parts.recipes import unpublished
from cilbench.protocols.errors import UsageError


class SsreConfig(MethodConfig):
    source: str = "published for CIFAR-100, with PyCIL's first task"
    base: Recipe = FromScratch(epochs=101, lr=1e-3, batch_size=64, optimizer="adam", milestones=(45, 90))
    learn: Recipe = FromScratch(epochs=60, lr=2e-4, optimizer="adam", milestones=(45,))
    temperature: PositiveFloat = 0.1
    """Divides the logits in both cross-entropies."""
    proto_weight: NonNegativeFloat = 10.0
    """Weight of the loss on the prototypes."""
    kd_weight: NonNegativeFloat = 1.0
    """Weight of the feature distillation, a sum over the batch that grows with its size."""


class Expanded(nn.Module):
    """A frozen convolution and BatchNorm, and a 1 x 1 convolution beside them. They run as one kernel."""

    def __init__(self, main: ConvNorm) -> None:
        super().__init__()
        self.conv, self.norm = main.conv, main.norm
        self.renew()

    def renew(self) -> None:
        self.side = training_only(nn.ParameterDict({"weight": torch.zeros(*self.conv.weight.shape[:2], 1, 1)}))

    def folded(self) -> tuple[Tensor, Tensor]:
        weight, shift = ConvNorm.folded(self.conv, self.norm)
        return weight + F.pad(self.side["weight"], (1, 1, 1, 1)), shift

    def forward(self, maps: Tensor) -> Tensor:
        return F.conv2d(maps, *self.folded(), self.conv.stride, self.conv.padding)

    def absorb(self) -> None:
        """Leaves BatchNorm only its shift, and the side nothing."""
        weight, shift = self.folded()
        self.norm.reset_parameters()
        self.norm.get_buffer("running_var").sub_(self.norm.eps)
        self.conv.weight.copy_(weight)
        self.norm.bias.copy_(shift)
        self.side["weight"].zero_()


@register("ssre")
class Ssre(Method[SsreConfig]):
    """Learn 1 x 1 convolutions beside a frozen network, then fold them into it (Zhu et al., CVPR 2022)."""

    title = "SSRE"
    tunable = {"kd_weight": Range(0.01, 10), "proto_weight": Range(0.1, 30)}
    keeps = "no images"

    @classmethod
    def defaults(cls, protocol: Protocol) -> SsreConfig:
        return SsreConfig(**unpublished("ssre", protocol))

    def build(self) -> None:
        super().build()
        if not any(isinstance(module, BasicBlock) for module in self.backbone.modules()):
            raise UsageError(
                f"ssre expands the blocks of cilbench's own ResNets, and {self.protocol.backbone} is not one"
            )
        self.head = LinearHead(self.feature_dim, like_torch=True)
        self.prototypes: Tensor = nn.Buffer(torch.empty(0, self.feature_dim))

    def expansions(self) -> list[Expanded]:
        return [module for module in self.backbone.modules() if isinstance(module, Expanded)]

    def grow(self, task: Task) -> None:
        for expansion in self.expansions():
            expansion.renew()
        if not task.is_first:
            self.teacher = teacher_of(self.backbone)
        if task.index == 1:
            for block in [module for module in self.backbone.modules() if isinstance(module, BasicBlock)]:
                block.add_module("first", Expanded(block.first))
                block.add_module("second", Expanded(block.second))
        self.head.add_classes(task.new_classes)
        self.prototypes = with_rows(self.prototypes, task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        sides = [expansion.side for expansion in self.expansions()]
        learn = Train("learn", self.loss, self.config.learn, trains=[*sides, self.head])
        train = Train("base", self.loss, self.config.base) if task.is_first else learn
        return [train, Fit("prototypes", self.fit, augmented=True)]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        config, features = self.config, self.backbone(batch.images)
        errors = F.cross_entropy(self.head(features) / config.temperature, batch.labels, reduction="none")
        if self.task.is_first:
            return {"ce": errors.mean()}
        old = self.prototypes[: self.task.old_classes]
        likeness = (F.normalize(features, dim=1) @ F.normalize(old, dim=1).T).amax(1)  # as released, with its gradient
        drawn = torch.randint(len(old), (config.learn.batch_size,), device=old.device)
        return {
            "ce": ((1 - likeness) * errors).mean(),
            "kd": config.kd_weight * (likeness * (features - self.teacher(batch.images)).norm(dim=1)).sum(),
            "proto": config.proto_weight * F.cross_entropy(self.head(old[drawn]) / config.temperature, drawn),
        }

    def fit(self, features: Tensor, labels: Tensor) -> None:
        store_class_means(self.prototypes, features, labels)

    def finish(self, task: Task) -> None:
        for expansion in self.expansions():
            expansion.absorb()
