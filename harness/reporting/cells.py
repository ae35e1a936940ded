"""Values as the text of a table's cells."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple

from cilbench.records.table import Cell

Format = Literal["rich", "latex", "tabular", "markdown", "csv", "json"]

MISSING = "–"  # noqa: RUF001
TIMES = "×"  # noqa: RUF001


class Spread(NamedTuple):
    """A value over seeds."""

    mean: float | None
    std: float | None

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread":
        known = [value for value in values if value is not None]
        return cls(fmean(known) if known else None, stdev(known) if len(known) > 1 else None)

    def text(self, digits: int = 2) -> str:
        return number(self.mean, digits) + ("" if self.std is None else f" ± {self.std:.{digits}f}")


def number(value: float | None, digits: int = 2, signed: bool = False) -> str:
    return MISSING if value is None else f"{value:{'+' if signed else ''}z.{digits}f}"


def cells(*texts: object) -> list[Cell]:
    return [Cell(MISSING if text is None else str(text)) for text in texts]


def ranks(values: Sequence[float | None], higher_is_better: bool = True) -> list[int | None]:
    """Best and second best, by the two decimals shown. A value with nothing to beat is neither."""
    shown = [None if value is None else round(value, 2) for value in values]
    known = [value for value in shown if value is not None]
    podium = sorted(set(known), reverse=higher_is_better)[:2] if len(known) > 1 else []
    return [podium.index(value) if value in podium else None for value in shown]
