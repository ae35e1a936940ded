"""BEEF (Wang et al., ICLR 2023), in the form that its authors released."""

import copy

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from cilbench.methods import (
    Batch,
    FromScratch,
    LinearHead,
    Method,
    MethodConfig,
    Pool,
    Protocol,
    Range,
    Recipe,
    Stage,
    Task,
    Train,
    register,
    training_only,
)
from cilbench.methods.parts.backbones import Branches, evaluating
from cilbench.methods.parts.recipes import unpublished


class BeefConfig(MethodConfig):
    base: Recipe = FromScratch(epochs=200, lr=0.1)
    expand: Recipe = FromScratch(epochs=170, lr=0.1)
    fuse: Recipe = FromScratch(epochs=60, lr=0.05)
    tau: PositiveFloat = 1.7
    """Divides the old tasks' logits during expansion; larger favours old classes."""
    lambda_: NonNegativeFloat = 0.01
    """Weight of the energy loss."""
    langevin_steps: NonNegativeInt = 3
    """Sampler steps that turn a rotated image into a negative."""
    langevin_rate: NonNegativeFloat = 0.01
    """Size of a sampler step."""
    langevin_noise: NonNegativeFloat = 0.001
    """Deviation of the noise added at each sampler step."""
    shrink_batch: bool = False
    """After each task t from 1 on, multiply the batch size by (t + 1) / (t + 2)."""


@register("beef")
class Beef(Method[BeefConfig]):
    """A backbone per task, trained in isolation against energy-based negatives, then fused (Wang et al., ICLR 2023)."""

    title = "BEEF"
    tunable = {"tau": Range(1.0, 4), "lambda": Range(0.001, 0.3)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> BeefConfig:
        if ours := unpublished("beef", protocol):
            return BeefConfig(**ours)
        if protocol.has_small_images:
            return BeefConfig(source="published for CIFAR-100 B50 Inc10")
        as_published = (protocol.facts.family, protocol.classes) == ("ImageNet-100", 100) and protocol.base > 0
        batch_size = 512 if as_published else 128
        return BeefConfig(
            source="published for ImageNet-100 B50 Inc10" + ("" if as_published else ", at a constant batch of 128"),
            base=FromScratch(epochs=200, lr=0.1, batch_size=batch_size),
            expand=FromScratch(epochs=120, lr=0.1, batch_size=batch_size),
            fuse=FromScratch(epochs=60, lr=0.05, batch_size=batch_size),
            tau=3,
            lambda_=0.1,
            shrink_batch=as_published,
        )

    def build(self) -> None:
        first = self.new_backbone()
        self.branches = Branches([first])
        self.dim = first.dim
        self.head = LinearHead(self.dim)
        self.local_label: Tensor = nn.Buffer(torch.empty(0, dtype=torch.long), persistent=False)

    def grow(self, task: Task) -> None:
        if not task.is_first:
            self.branches.append(copy.deepcopy(self.branches[0]))
        self.head.add_classes(task.new_classes, new_features=0 if task.is_first else self.dim)
        # Its rows: a backward prototype per old task, the new classes, and a forward prototype per class seen.
        self.local_head = training_only(LinearHead(self.dim, task.index + task.new_classes + task.classes))
        self.fusion = training_only(nn.ParameterDict({name: torch.zeros(task.index) for name in ("alpha", "beta")}))
        # A class's row there: its task if it is old, and one of its own if it is new.
        old_rows = self.local_label.clamp(max=task.index - 1)
        self.local_label = torch.cat([old_rows, task.index + torch.arange(task.new_classes)])

    def stages(self, task: Task) -> list[Stage]:
        newest = [self.branches[-1], self.local_head]
        name, recipe = ("base", self.config.base) if task.is_first else ("expand", self.sized(self.config.expand))
        expand = Train(name, self.expansion_loss, recipe, trains=newest, further_losses=[self.energy_loss])
        if task.is_first:
            return [expand]
        return [
            expand,
            Train(
                "fuse",
                self.fusion_loss,
                self.sized(self.config.fuse),
                data=Pool.BALANCED_RANDOM,
                trains=[self.fusion],
                updates_batch_norm=list(self.branches)[1:],
            ),
        ]

    def sized(self, recipe: Recipe) -> Recipe:
        size = recipe.batch_size
        for finished in range(1, self.task.index if self.config.shrink_batch else 0):
            size = max(2, size * (finished + 1) // (finished + 2))
        return recipe.but(batch_size=size)

    @property
    def known_rows(self) -> int:
        """The local head's rows before the forward prototypes."""
        return self.task.index + self.task.new_classes

    def local_logits(self, images: Tensor) -> Tensor:
        return self.local_head(self.branches[-1](images))

    def expansion_loss(self, batch: Batch) -> dict[str, Tensor]:
        labels, old_tasks = self.local_label[batch.labels], self.task.index
        logits = self.local_logits(batch.images)
        aligned = torch.cat([logits[:, :old_tasks] / self.config.tau, logits[:, old_tasks : self.known_rows]], dim=1)
        return {"ce": F.cross_entropy(aligned, labels)}

    def energy_loss(self, batch: Batch) -> dict[str, Tensor]:
        labels = self.local_label[batch.labels]
        energies = self.local_logits(self.negatives(batch.images))
        # As released: every label in the batch is masked in every row, and with about 0 rather than minus infinity.
        in_batch = (labels[:, None] == torch.arange(energies.shape[1], device=labels.device)).any(0)
        energy = F.cross_entropy(energies.masked_fill(in_batch, 1e-9), self.known_rows + batch.labels)
        return {"energy": self.config.lambda_ * energy}

    def negatives(self, images: Tensor) -> Tensor:
        """Upside-down images, moved by Langevin steps towards looking like known classes."""

        def log_unknown_mass(samples: Tensor) -> Tensor:
            # In logs throughout: a confident network's mass underflows to 0, and its gradient to NaN.
            return self.local_logits(samples).log_softmax(1)[:, self.known_rows :].logsumexp((0, 1))

        samples = images.flip(2, 3)
        with evaluating(self.branches[-1]), torch.no_grad():
            for _ in range(self.config.langevin_steps):
                slope = torch.func.grad(log_unknown_mass)(samples)
                noise = self.config.langevin_noise * torch.randn_like(slope)
                samples = samples - self.config.langevin_rate * slope + noise
        return samples

    def fused_rows(self) -> tuple[Tensor, Tensor]:
        """Every class's weights on the newest branch, and its bias."""
        scale = F.pad(1 + self.fusion["alpha"], (0, self.task.new_classes), value=1.0)
        shift = F.pad(self.fusion["beta"], (0, self.task.new_classes))
        weight = scale[:, None] * self.local_head.weight[: self.known_rows]
        bias = scale * self.local_head.bias[: self.known_rows] + shift
        return weight[self.local_label], bias[self.local_label]

    def fusion_loss(self, batch: Batch) -> dict[str, Tensor]:
        features = self.features(batch.images)
        from_old = F.linear(features[:, : -self.dim], self.head.weight[: self.task.old_classes, : -self.dim])
        logits = F.linear(features[:, -self.dim :], *self.fused_rows()) + F.pad(from_old, (0, self.task.new_classes))
        return {"ce": F.cross_entropy(logits, batch.labels)}

    def finish(self, task: Task) -> None:
        weight, bias = self.fused_rows()
        self.head.weight[task.old_classes :] = 0
        self.head.weight[:, -self.dim :] = weight
        self.head.bias.copy_(bias)  # as released: earlier tasks' biases are dropped

    @property
    def feature_dim(self) -> int:
        return self.dim * len(self.branches)

    def features(self, images: Tensor) -> Tensor:
        return self.branches(images)
