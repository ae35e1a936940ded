"""Zero-dimensional persistence for many point clouds at once, with fixed shapes and gradients.

The clouds share one n x n matrix of distances. `groups` gives each point's cloud as a number below n, or n for none.
"""

import math

import torch
from torch import Tensor

_ENTRIES_AT_ONCE = 2**24


def deaths(distances: Tensor, groups: Tensor) -> Tensor:
    """For each point, the distance at which it first joins an earlier one of its cloud, or 0 if there is none.

    Within a cloud these are the edges of its minimum spanning tree, each once: the deaths of its Vietoris-Rips bars.
    """
    count, device = len(groups), groups.device
    never = count * count
    earlier = torch.ones(count, count, dtype=torch.bool, device=device).tril(-1)
    is_edge = earlier & (groups[:, None] == groups) & (groups < count)
    # Ranks have no ties, so the tree is unique even where distances repeat.
    by_length = distances.detach().masked_fill(~is_edge, torch.inf).flatten().argsort(stable=True)
    rank = by_length.argsort().view(count, count).masked_fill(~is_edge, never)
    merges = torch.minimum(rank, rank.T).masked_fill(torch.eye(count, dtype=torch.bool, device=device), -1)
    merges = merges.to(torch.int16 if never < 2**15 else torch.int32)
    for _ in range(math.ceil(math.log2(max(1, count - 1)))):
        merges = _minimax_square(merges)
    joining = merges.masked_fill(~earlier, never).amin(1).long()
    return distances.flatten()[by_length[joining.clamp(max=never - 1)]] * (joining < never)


def diagram_distances(distances: Tensor, other: Tensor, groups: Tensor) -> Tensor:
    """Entry g is the exact 1-Wasserstein distance (L1 ground norm) between cloud g's two diagrams.

    All bars are born at 0, so the best matching pairs the deaths in sorted order.
    """

    def in_order(values: Tensor) -> Tensor:
        by_value = values.detach().argsort(stable=True)
        return values[by_value[groups[by_value].argsort(stable=True)]]

    gaps = (in_order(deaths(distances, groups)) - in_order(deaths(other, groups))).abs()
    belongs = torch.arange(len(groups), device=groups.device)[:, None] == groups.sort().values
    return (belongs * gaps).sum(1)


def _minimax_square(merges: Tensor) -> Tensor:
    """The longest edge of the best path, over paths with up to twice as many edges as before."""
    rows = max(1, _ENTRIES_AT_ONCE // merges.numel())
    # The matrix is symmetric, which lets the reduction run along memory.
    return torch.cat([torch.maximum(block[:, None], merges).amin(2) for block in merges.split(rows)])
