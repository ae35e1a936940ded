"""Classifiers that grow."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def uniform(*shape: int, bound: float) -> Tensor:
    return torch.empty(shape).uniform_(-bound, bound)


def appended(old: Tensor, new: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.cat([old.detach(), new]))


class LinearHead(nn.Module):
    """A linear layer that keeps its old entries when it grows. Fresh weights have variance 1 / fan-in, biases are 0."""

    def __init__(self, dim: int, classes: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, dim))
        self.bias = nn.Parameter(torch.empty(0))
        if classes:
            self.add_classes(classes)

    def add_classes(self, count: int, new_features: int = 0) -> None:
        classes, dim = self.weight.shape
        weight = uniform(classes + count, dim + new_features, bound=math.sqrt(3 / (dim + new_features)))
        weight[:classes, :dim] = self.weight.detach()
        self.weight = nn.Parameter(weight)
        self.bias = appended(self.bias, torch.zeros(count))

    @torch.no_grad()
    def align(self, old_classes: int) -> None:
        """Weight alignment: give the new rows the mean norm of the old ones."""
        norms = self.weight.norm(dim=1)
        self.weight[old_classes:] *= norms[:old_classes].mean() / norms[old_classes:].mean()

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)
