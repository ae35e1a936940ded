"""What LUCIR and PODNet share: a cosine head whose old rows are frozen, and a loss on the features' direction."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.methods.parts.heads import uniform


class GrowingCosineHead(nn.Module):
    """A class's score is its proxies' cosines, weighted by their own softmax, times one learnt scale."""

    def __init__(self, dim: int, proxies: int = 1) -> None:
        super().__init__()
        self.proxies = proxies
        self.old = nn.Parameter(torch.empty(0, dim), requires_grad=False)
        self.new = nn.Parameter(torch.empty(0, dim))
        self.scale = nn.Parameter(torch.ones(()))

    def add_classes(self, count: int) -> None:
        dim = self.new.shape[1]
        self.old = nn.Parameter(torch.cat([self.old, self.new]), requires_grad=False)
        self.new = nn.Parameter(uniform(count * self.proxies, dim, bound=dim**-0.5))

    def cosines(self, features: Tensor) -> Tensor:
        rows = F.normalize(torch.cat([self.old, self.new]), dim=1)
        each = F.linear(F.normalize(features, dim=1), rows).unflatten(1, (-1, self.proxies))
        return (each.softmax(2) * each).sum(2)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * self.cosines(features)


def turned_away(features: Tensor, teacher_features: Tensor) -> Tensor:
    """The mean of 1 - cosine."""
    return 1 - F.cosine_similarity(features, teacher_features).mean()
