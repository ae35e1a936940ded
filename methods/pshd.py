"""Persistence Homology Distillation (Fan et al., NeurIPS 2024), supervised."""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from cilbench.methods import (
    Range,
    register,
)
from cilbench.methods.der import Der, DerConfig
from cilbench.methods.parts.persistence import diagram_distances

_SEED_ROUNDS = 4


class PshdConfig(DerConfig):
    lambda_: NonNegativeFloat = 1.0
    """Weight of both persistence terms."""
    threshold: float = Field(default=0.8, ge=0, le=1)
    """Samples are neighbours if the cosine of the teacher's probabilities exceeds it."""
    hops: PositiveInt = 3
    """How many steps between neighbours a group reaches from its seed."""


@register("pshd")
class Pshd(Der):
    """DER, keeping the persistence diagrams of the replayed samples' neighbourhoods (Fan et al., NeurIPS 2024)."""

    title = "PsHD"
    first_task = "der"
    tunable = {"lambda": Range(0.04, 10), "threshold": Range(0.5, 0.95, log=False)}
    distils = True
    config: PshdConfig

    def distil(self, logits: Tensor, teacher_logits: Tensor, replayed: Tensor) -> dict[str, Tensor]:
        config = self.config
        groups = neighbourhoods(1 - distances(teacher_logits), replayed, config.threshold, config.hops)
        within, between = persistence_losses(logits, teacher_logits, groups)
        return {"local": config.lambda_ * within, "group": config.lambda_ * between}


def distances(logits: Tensor) -> Tensor:
    points = F.normalize(logits.softmax(1), dim=1)
    return 1 - points @ points.T


def neighbourhoods(similarity: Tensor, replayed: Tensor, threshold: float, hops: int) -> Tensor:
    """Each row's seed, or the batch size for none. Rows that no earlier seed reaches become seeds, in batch order."""
    rows = torch.arange(len(replayed), device=replayed.device)
    adjacent = ((similarity > threshold) | (rows[:, None] == rows)) & replayed[:, None] & replayed
    reach = adjacent
    for _ in range(hops - 1):
        reach = reach.float() @ adjacent.float() > 0
    undecided, seeds = replayed, torch.zeros_like(replayed)
    for _ in range(_SEED_ROUNDS):
        new = undecided & ~(reach & (rows < rows[:, None]) & undecided).any(1)
        seeds, undecided = seeds | new, undecided & ~(reach & new).any(1)
    return torch.where(reach & seeds, rows, len(rows)).amin(1)


def persistence_losses(logits: Tensor, teacher_logits: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The term within the groups, and the one between their mean logits."""
    members = torch.arange(len(groups), device=groups.device)[:, None] == groups
    sizes = members.sum(1)
    count = (sizes > 0).sum()
    gaps = diagram_distances(distances(logits), distances(teacher_logits), groups)
    within = (gaps / (sizes * (sizes - 1)).clamp(min=1)).sum() / count.clamp(min=1)

    average = members.to(logits.dtype) / sizes.clamp(min=1)[:, None]
    as_one_group = torch.where(sizes > 0, 0, len(groups))
    gap = diagram_distances(distances(average @ logits), distances(average @ teacher_logits), as_one_group)[0]
    return within, gap / (count * (count - 1)).clamp(min=1)
