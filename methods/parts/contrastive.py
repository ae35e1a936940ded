"""TagFex's parts: a contrastive loss over two views, and attention that merges two networks' maps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def info_nce(anchors: Tensor, others: Tensor, temperature: float) -> Tensor:
    """The rows are all first views and then all second views. Each must pick its image's other view."""
    rows = torch.arange(len(anchors), device=anchors.device)
    similarity = F.normalize(anchors, dim=1) @ F.normalize(others, dim=1).T / temperature
    return F.cross_entropy(similarity.masked_fill(rows[:, None] == rows, -torch.inf), rows.roll(len(rows) // 2))


class MergeAttention(nn.Module):
    """The positions of one map ask, and those of both answer. Gives the mean over the positions."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.own_norm, self.other_norm = nn.LayerNorm(channels), nn.LayerNorm(channels)
        # Xavier's deviation for each of five square matrices: a query, and a key and a value for each map.
        self.own_weight = nn.Parameter(torch.randn(3 * channels, channels) * channels**-0.5)
        self.other_weight = nn.Parameter(torch.randn(2 * channels, channels) * channels**-0.5)

    def forward(self, own: Tensor, other: Tensor) -> Tensor:
        mine = F.linear(self.own_norm(own.flatten(2).mT), self.own_weight).chunk(3, dim=2)
        theirs = F.linear(self.other_norm(other.flatten(2).mT), self.other_weight).chunk(2, dim=2)
        parts = mine[0], torch.cat([theirs[0], mine[1]], dim=1), torch.cat([theirs[1], mine[2]], dim=1)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(query, key, value).mean(2).flatten(1)
