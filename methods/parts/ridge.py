"""Ridge regression on random features, grown task by task. RanPAC and ACIL are both this classifier."""

import logging
from abc import abstractmethod

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from cilbench.methods import (
    FromScratch,
    Range,
    Recipe,
    Task,
    training_only,
)
from cilbench.methods.parts.frozen import FrozenConfig, FrozenMethod
from cilbench.methods.parts.heads import with_rows

log = logging.getLogger(__name__)

_RIDGES = [10.0**power for power in range(-8, 9)]
_ROWS_AT_ONCE = 4096
_COLUMNS_AT_ONCE = 512
_MOST_ROWS_TO_CHOOSE_ON = 20_000


class RidgeConfig(FrozenConfig):
    base: Recipe | None = FromScratch(epochs=160, lr=0.1, milestones=(120, 140))
    width: int = Field(ge=1, le=65_536)
    """The number M of random features. The state holds M x M numbers."""
    ridge: PositiveFloat | None
    """With none, it is chosen in each task on a fifth of that task's training images."""


class RidgeMethod(FrozenMethod[RidgeConfig]):
    """Everything after the backbone is float64: in float32 the solution is off by tens of percent."""

    @classmethod
    def search_space(cls, config: RidgeConfig) -> dict[str, Range]:
        return super().search_space(config) | ({"ridge": Range(1e-3, 1e3)} if config.ridge else {})

    @abstractmethod
    def draw_projection(self) -> Tensor: ...

    def build(self) -> None:
        super().build()
        width, double = self.config.width, torch.float64
        self.projection: Tensor = nn.Buffer(self.draw_projection())
        self.gram: Tensor = nn.Buffer(torch.zeros(width, width, dtype=double))
        self.class_sums: Tensor = nn.Buffer(torch.zeros(0, width, dtype=double))
        self.weight: Tensor = nn.Buffer(torch.zeros(0, width, dtype=double))
        self.ridge: Tensor = nn.Buffer(torch.tensor(self.config.ridge or 1.0, dtype=double))

    def first_head(self, classes: int) -> nn.Module:
        return training_only(nn.Linear(self.feature_dim, classes, bias=False))

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.class_sums = with_rows(self.class_sums, task.new_classes)
        self.weight = with_rows(self.weight, task.new_classes)

    def expand(self, features: Tensor) -> Tensor:
        return (features.double() @ self.projection.double()).relu_()

    def fit(self, features: Tensor, labels: Tensor) -> None:
        targets = F.one_hot(labels, self.task.classes).double()
        for rows, own_targets in zip(features.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True):
            hidden = self.expand(rows)
            add_gram(self.gram, hidden)
            self.class_sums.addmm_(own_targets.T, hidden)
        if self.config.ridge is None and len(labels) > 1:
            shuffled = torch.randperm(len(labels), device=labels.device)[:_MOST_ROWS_TO_CHOOSE_ON]
            errors = held_out_errors(self.expand(features[shuffled]), targets[shuffled], _RIDGES)
            best = int(errors.nan_to_num(torch.inf).argmin())
            self.ridge.fill_(_RIDGES[best])
            edge = ", an end of the range tried" * (best in (0, len(_RIDGES) - 1))
            log.info("%s chose the ridge %g in task %d%s", self.name, _RIDGES[best], self.task.index + 1, edge)
        system = self.gram.clone()
        system.diagonal().add_(self.ridge)
        factor, failed = torch.linalg.cholesky_ex(system)
        # A ridge below the Gram matrix's rounding error leaves it indefinite.
        sums = self.class_sums.T
        self.weight.copy_(
            (
                torch.linalg.ldl_solve(*torch.linalg.ldl_factor(system), sums)
                if failed
                else torch.cholesky_solve(sums, factor)
            ).T
        )

    def classify(self, features: Tensor) -> Tensor:
        return F.linear(self.expand(features), self.weight).float()


def add_gram(gram: Tensor, rows: Tensor) -> Tensor:
    """Adds rows^T rows in place, but only to the lower triangle: the decompositions read no more."""
    for start in range(0, len(gram), _COLUMNS_AT_ONCE):
        block = slice(start, start + _COLUMNS_AT_ONCE)
        gram[start:, block].addmm_(rows[:, start:].T, rows[:, block])
    return gram


def held_out_errors(hidden: Tensor, targets: Tensor, ridges: list[float]) -> Tensor:
    """Each ridge's squared error on the last fifth of the rows when fitted on the rest, from one decomposition."""
    cut, width = 4 * len(hidden) // 5, hidden.shape[1]
    fitted, held = hidden[:cut], hidden[cut:]
    if cut <= width:
        values, vectors = torch.linalg.eigh(add_gram(hidden.new_zeros(cut, cut), fitted.T))
        left, right = held @ fitted.T @ vectors, vectors.T @ targets[:cut]
    else:
        values, vectors = torch.linalg.eigh(add_gram(hidden.new_zeros(width, width), fitted))
        left, right = held @ vectors, vectors.T @ (fitted.T @ targets[:cut])
    return torch.stack([F.mse_loss(left @ (right / (values[:, None] + ridge)), targets[cut:]) for ridge in ridges])
