"""Exemplar rules, and memory counted in bytes."""

from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveInt

from cilbench.protocols.values import Value

MB = 2**20
MB_NOTE = "1 MB = 1,048,576 bytes."
BYTES_PER_PARAMETER = 4

Count = Literal["total", "extra", "survey"]
COUNTS: dict[Count, str] = {
    "total": "model, exemplars and statistics",
    "extra": "exemplars and statistics",
    "survey": "backbones and exemplars",
}


def image_bytes(side: int) -> int:
    """What one exemplar is charged: uint8 at the network's input size, whatever its file holds."""
    return 3 * side * side


class ExemplarRule(Value):
    """`count` exemplars for each class, or `count` shared equally by the classes seen."""

    count: PositiveInt
    per: Literal["class", "total"]

    def quota(self, classes: int) -> int:
        return self.count if self.per == "class" else self.count // classes

    def held(self, class_sizes: Sequence[int]) -> list[int]:
        quota = self.quota(len(class_sizes))
        return [min(size, quota) for size in class_sizes]

    def __str__(self) -> str:
        return f"{self.count:,} per class" if self.per == "class" else f"{self.count:,} in total"


class Footprint(Value):
    """What a method holds after a task."""

    params: int
    """#P: the parameters that prediction needs."""
    backbone_params: int
    model_bytes: int
    exemplars: int
    exemplar_bytes: int
    statistic_bytes: int
    training_bytes: int
    """Teachers and training-only heads. They are rebuilt for each task, so no total includes them."""

    @property
    def extra_bytes(self) -> int:
        return self.exemplar_bytes + self.statistic_bytes

    @property
    def total_bytes(self) -> int:
        return self.model_bytes + self.extra_bytes

    def counted(self, count: Count) -> int:
        survey = BYTES_PER_PARAMETER * self.backbone_params + self.exemplar_bytes
        return {"total": self.total_bytes, "extra": self.extra_bytes, "survey": survey}[count]
