"""Classifiers that grow."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def uniform(*shape: int, bound: float) -> Tensor:
    return torch.empty(shape).uniform_(-bound, bound)


def wide_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for large layers. On a CPU it runs as a convolution: oneDNN is twice as fast as MKL on AMD cores."""
    if not inputs.is_cpu:
        return F.linear(inputs, weight, bias)
    as_pixels = inputs.contiguous()[None, None].permute(0, 3, 1, 2)
    return F.conv2d(as_pixels, weight[:, :, None, None], bias)[0, :, 0].T


def appended(old: Tensor, new: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.cat([old.detach(), new]), old.requires_grad)


class LinearHead(nn.Module):
    """A linear layer that keeps its old entries when it grows.

    Fresh weights have variance 1 / fan-in and biases are 0, unless `like_torch` asks for `nn.Linear`'s start.
    """

    def __init__(self, dim: int, classes: int = 0, like_torch: bool = False) -> None:
        super().__init__()
        self.like_torch = like_torch
        self.weight = nn.Parameter(torch.empty(0, dim))
        self.bias = nn.Parameter(torch.empty(0))
        if classes:
            self.add_classes(classes)

    def add_classes(self, count: int, new_features: int = 0) -> None:
        classes, dim = self.weight.shape
        bound = math.sqrt((1 if self.like_torch else 3) / (dim + new_features))
        weight = uniform(classes + count, dim + new_features, bound=bound)
        weight[:classes, :dim] = self.weight.detach()
        self.weight = nn.Parameter(weight, self.weight.requires_grad)
        self.bias = appended(self.bias, uniform(count, bound=bound) if self.like_torch else torch.zeros(count))

    @torch.no_grad()
    def align(self, old_classes: int) -> None:
        """Weight alignment: give the new rows the mean norm of the old ones."""
        norms = self.weight.norm(dim=1)
        self.weight[old_classes:] *= norms[:old_classes].mean() / norms[old_classes:].mean()

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class CosineHead(nn.Module):
    """The cosine between the feature and each class's row, times one learnt scale."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(uniform(classes, dim, bound=dim**-0.5))
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * F.linear(F.normalize(features, dim=1), F.normalize(self.weight, dim=1))


class TaskHeads(nn.ModuleList):
    """A linear layer for each task, so that a stage can train the last one alone."""

    def __init__(self, dim: int, deviation: float | None = None) -> None:
        """Fresh weights are normal with that deviation, and biases 0. Without one they start as `nn.Linear`'s."""
        super().__init__()
        self.dim, self.deviation = dim, deviation

    def add_classes(self, count: int) -> None:
        self.append(head := nn.Linear(self.dim, count))
        if self.deviation:
            nn.init.normal_(head.weight, std=self.deviation)
            nn.init.zeros_(head.bias)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([head(features) for head in self], dim=1)


def by_class(features: Tensor, labels: Tensor) -> list[tuple[int, Tensor]]:
    """For `Fit` stages: each label with its features."""
    present, counts = labels.unique(return_counts=True)
    return list(zip(present.tolist(), features[labels.argsort(stable=True)].split(counts.tolist()), strict=True))


def store_class_means(means: Tensor, features: Tensor, labels: Tensor) -> None:
    """For `Fit` stages: overwrites the rows of the classes that are present."""
    for label, own in by_class(features, labels):
        means[label] = own.mean(0).view_as(means[label])


def with_rows(buffer: Tensor, count: int) -> Tensor:
    """A per-class statistic, with room for more classes."""
    return torch.cat([buffer, buffer.new_zeros(count, *buffer.shape[1:])])
