"""Interference-Free Low-Rank Adaptation (Liang and Li, CVPR 2024)."""

from functools import partial

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
    Method,
    MethodConfig,
    Protocol,
    Range,
    Recipe,
    Scratch,
    Stage,
    Task,
    Train,
    Visit,
    register,
    training_only,
)
from cilbench.methods.parts.doubles import in_float64
from cilbench.methods.parts.heads import TaskHeads
from cilbench.methods.parts.recipes import adam_on_vit, released_for_vit
from cilbench.methods.parts.vit import blocks_of, embed, encode
from cilbench.protocols.errors import UsageError


class InfLoraConfig(MethodConfig):
    learn: Recipe
    rank: PositiveInt = 10
    """Directions in which a task may change each block's keys and values."""
    threshold: float = Field(gt=0, lt=1)
    """The share of its inputs' energy that the first task protects. It rises towards 1 over the tasks."""


class LowRank(nn.Module):
    """Fixed directions, and what each adds to the keys and the values."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down: Tensor = nn.Buffer(torch.zeros(rank, width))
        self.up = nn.Parameter(torch.zeros(2 * width, rank))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(F.linear(tokens, self.down), self.up)


@register("inflora")
class InfLora(Method[InfLoraConfig]):
    """LoRA in directions that old tasks do not use, merged into the ViT after each task (Liang and Li, CVPR 2024)."""

    title = "InfLoRA"
    keeps = "no images"
    needs_vit = True
    tunable = {"rank": Range(1, 30), "threshold": Range(0.8, 0.99, log=False)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> InfLoraConfig:
        cifar, imagenet_r = (
            {"learn": adam_on_vit(epochs, 5e-4, 128, "quarter-cosine"), "threshold": threshold}
            for epochs, threshold in ((20, 0.95), (50, 0.98))
        )
        return InfLoraConfig(**released_for_vit("published", protocol, cifar, imagenet_r))

    def build(self) -> None:
        super().build()
        dim = self.feature_dim
        if self.config.rank > dim:
            raise UsageError(f"inflora.rank is {self.config.rank}, and {self.protocol.backbone} is {dim} wide")
        self.head = TaskHeads(dim)
        self.protected: Tensor = nn.Buffer(torch.zeros(len(blocks_of(self.backbone)), dim, dim))
        """For each block, the projection onto the directions that old tasks use."""

    def grow(self, task: Task) -> None:
        self.head.add_classes(task.new_classes)
        self.lora = training_only(nn.ModuleList(LowRank(self.feature_dim, self.config.rank) for _ in self.protected))
        self.moments = Scratch(torch.zeros_like(self.protected))

    def stages(self, task: Task) -> list[Stage]:
        size = self.config.learn.batch_size
        return [
            Visit("directions", self.measure, size, then=self.choose_directions),
            Train("learn", self.loss, self.config.learn, trains=[self.lora, self.head[-1]]),
            Visit("protect", self.measure, size, then=self.protect),
        ]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        features = encode(self.backbone, embed(self.backbone, batch.images), lora=self.lora)
        return {"ce": F.cross_entropy(self.head[-1](features), batch.labels - self.task.old_classes)}

    def measure(self, batch: Batch) -> None:
        """Sums the outer products of what each block's attention reads. Nothing depends on their scale."""

        def noting(moment: Tensor, lora: nn.Module, tokens: Tensor) -> Tensor:
            with torch.autocast(tokens.device.type, enabled=False):  # bf16 would drown the unused directions
                rows = tokens.flatten(0, 1).to(moment.dtype)
                moment.addmm_(rows.T, rows)
            return lora(tokens)

        lora = [partial(noting, *pair) for pair in zip(self.moments.values, self.lora, strict=True)]
        encode(self.backbone, embed(self.backbone, batch.images), lora=lora)

    def unprotected(self) -> tuple[Tensor, Tensor]:
        """For each block, the directions and singular values of the moments outside the protected subspace."""
        moments = in_float64(self.moments.values)
        directions, values, _ = torch.linalg.svd(moments - in_float64(self.protected) @ moments)
        return directions, values

    def choose_directions(self) -> None:
        for lora, directions in zip(self.lora, self.unprotected()[0], strict=True):
            lora.get_buffer("down").copy_((directions[:, : self.config.rank].T / 3**0.5).to(self.protected))
        self.moments.values.zero_()

    def protect(self) -> None:
        config, task, (directions, values) = self.config, self.task, self.unprotected()
        threshold = config.threshold + (1 - config.threshold) * task.index / len(self.protocol.tasks)
        # The share of the energy that is unprotected while a direction and all weaker ones are left out.
        left = values.square().flip(1).cumsum(1).flip(1) / in_float64(self.moments.values).square().sum((1, 2))[:, None]
        counts = (left > 1 - threshold).sum(1)
        if task.is_first:  # as released
            counts = (counts - 1).clamp(min=1)
        for protected, own, count in zip(self.protected, directions, counts.tolist(), strict=True):
            protected += (own[:, :count] @ own[:, :count].T).to(protected)

    def finish(self, task: Task) -> None:
        for block, lora in zip(blocks_of(self.backbone), self.lora, strict=True):
            block.attn.qkv.weight[self.feature_dim :] += lora.get_parameter("up") @ lora.get_buffer("down")
