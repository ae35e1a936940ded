"""Protocol names, the tasks they stand for, and the order of the classes."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import accumulate, pairwise
from typing import Self

from cilbench.protocols.datasets import CUSTOM, DATASETS
from cilbench.protocols.errors import UsageError, unknown
from cilbench.protocols.limits import check_limit
from cilbench.protocols.values import Value

DEFAULT_SEED = 1993
_LONGEST_NAME = 200
"""It names a folder."""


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
    """`<dataset>_b<base>_inc<step>` or `<dataset>_tasks5-3-2`. A first task as large as the others has `base` 0."""

    dataset: str
    base: int
    step: int
    sizes: tuple[int, ...] | None = None
    """Every task's, where they are spelt out. `base` and `step` then follow the first two."""

    @classmethod
    def parse(cls, name: str) -> Self:
        parts = re.fullmatch(r"(.+)_(?:b(\d{1,9})_inc(\d{1,9})|tasks(\d{1,9}(?:-\d{1,9})*))", name.lower(), re.ASCII)
        if not parts:
            close = get_close_matches(name.lower(), standard_protocols(), n=1)
            hint = f"; did you mean '{close[0]}'?" if close else ", as in cub_b0_inc20"
            raise UsageError(
                f"unknown protocol '{name}': write <dataset>_b<base>_inc<step> or <dataset>_tasks5-3-2{hint}"
            )
        check_limit(len(name), _LONGEST_NAME, "characters in a protocol's name")
        dataset, sizes = parts[1], tuple(map(int, parts[4].split("-"))) if parts[4] else None
        base, step = (sizes[0], sizes[:2][-1]) if sizes else (int(parts[2]), int(parts[3]))
        if dataset not in (*DATASETS, CUSTOM):
            raise UsageError(f"protocol '{name}': {unknown('dataset', dataset, [*DATASETS, CUSTOM])}")
        if 0 in (sizes or [step]):
            raise UsageError(f"protocol '{name}': a task takes at least 1 class")
        return cls(dataset=dataset, base=0 if base == step else base, step=step, sizes=sizes)

    @property
    def name(self) -> str:
        tasks = f"tasks{'-'.join(map(str, self.sizes))}" if self.sizes else f"b{self.base}_inc{self.step}"
        return f"{self.dataset}_{tasks}"

    @property
    def title(self) -> str:
        """Without the dataset."""
        return f"tasks {'-'.join(map(str, self.sizes))}" if self.sizes else f"B{self.base} Inc{self.step}"

    @property
    def schedule(self) -> "Schedule":
        """Without what a subclass adds."""
        return Schedule(dataset=self.dataset, base=self.base, step=self.step, sizes=self.sizes)

    @property
    def is_custom(self) -> bool:
        return self.dataset == CUSTOM

    @property
    def first_classes(self) -> int:
        return self.base or self.step

    def split(self, classes: int) -> list[Task]:
        """The tasks over that many classes; a remainder makes a shorter last task."""
        if self.sizes and sum(self.sizes) != classes:
            raise UsageError(
                f"protocol '{self.name}' does not fit: the data has {classes} classes, and its tasks take "
                f"{sum(self.sizes)}" + ("; --classes picks fewer" if sum(self.sizes) < classes else "")
            )
        if self.first_classes > classes or self.base == classes:
            raise UsageError(
                f"protocol '{self.name}' does not fit: the data has {classes} classes, and the first task takes "
                f"{self.first_classes}" + (", leaving none for a step" if self.base == classes else "")
            )
        ends = accumulate(self.sizes) if self.sizes else [*range(self.first_classes, classes, self.step), classes]
        edges = [0, *ends]
        return [Task(index, old, seen) for index, (old, seen) in enumerate(pairwise(edges))]


def standard_protocols() -> list[str]:
    return [f"{name}_{schedule}" for name, dataset in DATASETS.items() for schedule in dataset.standard_schedules]


def class_order(classes: int, seed: int) -> list[int]:
    """The field's order: NumPy's legacy generator, whose stream is frozen across versions."""
    import numpy as np  # not at the top, to keep it out of the start-up of `table` and `--help`

    return np.random.RandomState(seed).permutation(classes).tolist()
