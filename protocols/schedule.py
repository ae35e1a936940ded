"""Protocol names, the tasks they stand for, and the order of the classes."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise
from typing import Self

from cilbench.protocols.datasets import CUSTOM, DATASETS
from cilbench.protocols.errors import UsageError, unknown
from cilbench.protocols.values import Value

DEFAULT_SEED = 1993


@dataclass(frozen=True)
class Task:
    """One step of a schedule. Labels are positions in the class order, so old classes are `range(old_classes)`."""

    index: int
    old_classes: int
    classes: int

    @property
    def new_classes(self) -> int:
        return self.classes - self.old_classes

    @property
    def is_first(self) -> bool:
        return self.index == 0


class Schedule(Value):
    """`<dataset>_b<base>_inc<step>`. A first task as large as the others has `base` 0."""

    dataset: str
    base: int
    step: int

    @classmethod
    def parse(cls, name: str) -> Self:
        parts = re.fullmatch(r"(.+)_b([0-9]{1,9})_inc([0-9]{1,9})", name.lower())
        if not parts:
            close = get_close_matches(name.lower(), standard_protocols(), n=1)
            hint = f"; did you mean '{close[0]}'?" if close else ", as in cub_b0_inc20"
            raise UsageError(f"unknown protocol '{name}': write <dataset>_b<base>_inc<step>{hint}")
        dataset, base, step = parts[1], int(parts[2]), int(parts[3])
        if dataset not in (*DATASETS, CUSTOM):
            raise UsageError(f"protocol '{name}': {unknown('dataset', dataset, [*DATASETS, CUSTOM])}")
        if step == 0:
            raise UsageError(f"protocol '{name}': the step must be at least 1")
        return cls(dataset=dataset, base=0 if base == step else base, step=step)

    @property
    def name(self) -> str:
        return f"{self.dataset}_b{self.base}_inc{self.step}"

    @property
    def is_custom(self) -> bool:
        return self.dataset == CUSTOM

    @property
    def first_classes(self) -> int:
        return self.base or self.step

    def split(self, classes: int) -> list[Task]:
        """The tasks over that many classes; a remainder makes a shorter last task."""
        if self.first_classes > classes or self.base == classes:
            raise UsageError(
                f"protocol '{self.name}' does not fit: the data has {classes} classes, and the first task takes "
                f"{self.first_classes}" + (", leaving none for a step" if self.base == classes else "")
            )
        edges = [0, *range(self.first_classes, classes, self.step), classes]
        return [Task(index, old, seen) for index, (old, seen) in enumerate(pairwise(edges))]


def standard_protocols() -> list[str]:
    return [f"{name}_{schedule}" for name, dataset in DATASETS.items() for schedule in dataset.standard_schedules]


def class_order(classes: int, seed: int) -> list[int]:
    """The field's order: NumPy's legacy generator, whose stream is frozen across versions."""
    import numpy as np  # not at the top, to keep it out of the start-up of `table` and `--help`

    return np.random.RandomState(seed).permutation(classes).tolist()
