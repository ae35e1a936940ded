"""Slow Learner with Classifier Alignment (Zhang et al., ICCV 2023)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
    Drawn,
    Fit,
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
)
from cilbench.methods.parts.doubles import in_float64
from cilbench.methods.parts.heads import TaskHeads, by_class, with_rows
from cilbench.methods.parts.recipes import released_for_vit

_LEAST_VARIANCE = 1e-4


class SlcaConfig(MethodConfig):
    learn: Recipe
    align: Recipe = Recipe(epochs=5, lr=0.01, batch_size=256)
    backbone_rate: PositiveFloat = 0.01
    """The share of `learn.lr` at which the ViT learns."""
    draws: PositiveInt = 256
    """Features for each class in an epoch of the alignment."""
    temperature: PositiveFloat = 0.1
    """Divides the normalised logits there."""


@register("slca")
class Slca(Method[SlcaConfig]):
    """Tune the whole ViT slowly, then align the heads on each class's Gaussian (Zhang et al., ICCV 2023)."""

    title = "SLCA"
    keeps = "no images"
    needs_vit = True
    tunable = {"backbone_rate": Range(0.001, 0.1), "temperature": Range(0.02, 0.5)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> SlcaConfig:
        cifar, large = (
            {"learn": Recipe(epochs=end, lr=0.01, milestones=(drop,))} for end, drop in ((20, 18), (50, 40))
        )
        return SlcaConfig(**released_for_vit("published", protocol, cifar, large, large))

    def build(self) -> None:
        super().build()
        dim = self.feature_dim
        self.unaligned, self.head = auxiliary(TaskHeads(dim, deviation=0.02)), TaskHeads(dim)
        self.means: Tensor = nn.Buffer(torch.empty(0, dim))
        self.spreads: Tensor = nn.Buffer(torch.empty(0, dim, dim))
        """The Cholesky factors of the covariances."""

    def grow(self, task: Task) -> None:
        self.unaligned.add_classes(task.new_classes)
        self.head.add_classes(task.new_classes)
        self.means, self.spreads = with_rows(self.means, task.new_classes), with_rows(self.spreads, task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        config = self.config
        learn = Train(
            "learn",
            self.loss,
            config.learn,
            trains=[self.backbone, self.unaligned[-1]],
            rate_factors={self.backbone: config.backbone_rate},
        )
        drawn = Drawn(self.draw, config.draws * task.classes)
        align = Train("align", self.alignment_loss, config.align, data=drawn, trains=[self.head])
        return [learn, Fit("statistics", self.fit), *([] if task.is_first else [align])]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.unaligned[-1](self.backbone(batch.images))
        return {"ce": F.cross_entropy(logits, batch.labels - self.task.old_classes)}

    def fit(self, features: Tensor, labels: Tensor) -> None:
        for label, own in by_class(features, labels):
            covariance = in_float64(own).T.cov(correction=int(len(own) > 1))
            covariance.diagonal().add_(_LEAST_VARIANCE)
            self.means[label], self.spreads[label] = own.mean(0), torch.linalg.cholesky(covariance).to(own)
        self.head.load_state_dict(self.unaligned.state_dict())

    def draw(self) -> tuple[Tensor, Tensor]:
        """The older a class's task, the nearer to the origin its mean is taken to be."""
        tasks, (classes, dim) = self.protocol.tasks[: self.task.index + 1], self.means.shape
        centres = [
            (0.9 + 0.1 * (task.index + 1) / len(tasks)) * self.means[task.old_classes : task.classes] for task in tasks
        ]
        noise = torch.randn(classes, self.config.draws, dim, device=self.means.device)
        labels = torch.arange(classes, device=noise.device).repeat_interleave(self.config.draws)
        return torch.baddbmm(torch.cat(centres)[:, None], noise, self.spreads.mT).flatten(0, 1), labels

    def alignment_loss(self, batch: Batch) -> dict[str, Tensor]:
        by_task = [head(batch.images) for head in self.head]
        length = torch.stack([logits.norm(dim=1, keepdim=True) for logits in by_task]).mean(0) + 1e-7
        return {"ce": F.cross_entropy(torch.cat(by_task, dim=1) / (self.config.temperature * length), batch.labels)}
