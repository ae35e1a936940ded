"""The exemplar memory. It is the only way from a method to the images of earlier tasks."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.engine.herding import herd, unit
from cilbench.engine.pools import pool_sizes
from cilbench.methods import Pool
from cilbench.protocols.memory import ExemplarRule

Extract = Callable[[np.ndarray], Tensor]
"""The current network's features of some training rows."""


class Exemplars:
    def __init__(self, rule: ExemplarRule | None, extract: Extract) -> None:
        self.rule, self.extract = rule, extract
        self.rows: list[np.ndarray] = []
        """For each old class, the rows that it keeps, best first."""

    @property
    def counts(self) -> list[int]:
        return [len(rows) for rows in self.rows]

    def pool(self, pool: Pool, new: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """The rows that a stage may read, given each new class's. Equal generators make one split of held-out rows."""
        old_counts, new_counts = pool_sizes(pool, self.counts, [len(rows) for rows in new], self.rule)
        if pool in (Pool.HELD_OUT, Pool.NOT_HELD_OUT):
            from_end = -1 if pool is Pool.HELD_OUT else 1
            shuffled = [rng.permutation(rows)[::from_end] for rows in (*self.rows, *new)]
            return np.concatenate(_first(shuffled, old_counts + new_counts))
        if pool is Pool.BALANCED_HERDED:
            new = self._herded(new, new_counts)
        elif pool is Pool.BALANCED_RANDOM:
            new = [rng.permutation(rows) for rows in new]
        return np.concatenate(_first([*self.rows, *new], old_counts + new_counts))

    def update(self, new: Sequence[np.ndarray], counts: Sequence[int]) -> None:
        """Take in the new classes, and shorten the old ones; those are never herded again."""
        new = self._herded(new, counts[len(self.rows) :]) if self.rule else new
        self.rows = _first([*self.rows, *new], counts)

    def class_means(self, extract: Extract) -> Tensor:
        features = unit(extract(np.concatenate(self.rows)))
        return F.normalize(torch.stack([own.mean(0) for own in features.split(self.counts)]), dim=1)

    def _herded(self, classes: Sequence[np.ndarray], counts: Sequence[int]) -> list[np.ndarray]:
        features = self.extract(np.concatenate(classes)).split([len(rows) for rows in classes])
        return [rows[picks] for rows, picks in zip(classes, herd(features, counts), strict=True)]


def _first(classes: Sequence[np.ndarray], counts: Sequence[int]) -> list[np.ndarray]:
    return [rows[:count] for rows, count in zip(classes, counts, strict=True)]
