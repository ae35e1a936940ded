"""Chooses exemplars whose mean follows their class's mean (Rebuffi et al., 2017), for many classes at once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cilbench.methods.parts.doubles import in_float64

_VALUES_AT_ONCE = 2**24


def unit(features: Tensor) -> Tensor:
    return features / (features.norm(dim=-1, keepdim=True) + 1e-8)


def herd(classes: Sequence[Tensor], counts: Sequence[int]) -> list[np.ndarray]:
    """For each class's features, the positions of its first `count` picks, best first."""
    together = max(1, _VALUES_AT_ONCE // max(features.numel() for features in classes))
    picks = []
    for start in range(0, len(classes), together):
        group = slice(start, start + together)
        ranked = _rank(classes[group], max(counts[group])).cpu().numpy()
        picks += [row[:count] for row, count in zip(ranked, counts[group], strict=True)]
    return picks


def _rank(classes: Sequence[Tensor], count: int) -> Tensor:
    vectors = unit(in_float64(pad_sequence(list(classes), batch_first=True)))
    device = vectors.device
    sizes = torch.tensor([len(features) for features in classes], device=device)[:, None]
    every_class = torch.arange(len(classes), device=device)
    mean = vectors.sum(1) / sizes
    # Pick j minimises |gap - v| with gap = j mean - the sum so far, which is to minimise |v|^2 / 2 - v . gap.
    cost = (vectors.square().sum(2) / 2).masked_fill(torch.arange(vectors.shape[1], device=device) >= sizes, torch.inf)
    gap = torch.zeros_like(mean)
    picks = torch.empty(len(classes), count, dtype=torch.long, device=device)
    for turn in range(count):
        gap += mean
        picks[:, turn] = pick = (cost - torch.bmm(vectors, gap[:, :, None])[:, :, 0]).argmin(1)
        cost[every_class, pick] = torch.inf
        gap -= vectors[every_class, pick]
    return picks
