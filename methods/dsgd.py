"""Dynamic Sub-graph Distillation (Fan et al., AAAI 2024), supervised."""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from cilbench.methods import (
    Range,
    register,
)
from cilbench.methods.der import Der, DerConfig


class DsgdConfig(DerConfig):
    lambda_: NonNegativeFloat = 1.0
    """Weight of the sub-graph loss."""
    steps: PositiveInt = 3
    """Length K of the random walks."""
    gamma: float = Field(default=1.0, gt=0, le=30)
    """How sharply a walk prefers similar samples."""
    restart: float = Field(default=0.0, ge=0, lt=1)
    """The chance r that a walk restarts at each step."""


@register("dsgd")
class Dsgd(Der):
    """DER, keeping where random walks over the replayed samples lead (Fan et al., AAAI 2024)."""

    title = "DSGD"
    first_task = "der"
    tunable = {"lambda": Range(0.04, 10), "gamma": Range(0.5, 5), "steps": Range(1, 5, log=False)}
    distils = True
    config: DsgdConfig

    def distil(self, logits: Tensor, teacher_logits: Tensor, replayed: Tensor) -> dict[str, Tensor]:
        config = self.config
        student, teacher = (
            walks(transitions(own, replayed, config.gamma), config.steps, config.restart)
            for own in (logits, teacher_logits)
        )
        return {"dsgd": config.lambda_ * (student - teacher).square().sum()}


def transitions(logits: Tensor, nodes: Tensor, gamma: float) -> Tensor:
    """Entry (i, j) is the chance of a step from j to i. Rows and columns outside `nodes` are 0."""
    unit = F.normalize(logits, dim=1, eps=1e-8)
    affinity = torch.exp(gamma * (unit @ unit.T - 1)) * (nodes[:, None] & nodes)
    # A node's own affinity is 1, so only the empty columns need a divisor.
    return affinity / (affinity.sum(0) + ~nodes)


def walks(step: Tensor, steps: int, restart: float) -> Tensor:
    total = power = step = (1 - restart) * step
    for _ in range(steps - 1):
        power = power @ step
        total = total + power
    return total
