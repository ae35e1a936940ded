"""A table as content, before any format is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

Format = Literal["rich", "latex", "markdown", "csv", "json"]

MISSING = "–"  # noqa: RUF001
TIMES = "×"  # noqa: RUF001


class Cell(NamedTuple):
    text: str
    rank: int | None = None
    """0 for the best in its column and 1 for the second."""


@dataclass
class Table:
    headers: list[str]
    rows: list[list[Cell]]
    caption: str
    data: list[dict[str, Any]]
    """The same content unrounded, one flat row each, for CSV and JSON."""
    groups: list[tuple[str, int]] = field(default_factory=list)
    """Titles above the last headers, each with the number of columns that it spans."""
    text_columns: int = 1
    rule_before: int | None = None
    """The row at which a second section starts."""

    def flat_headers(self) -> list[str]:
        titles = [title for title, span in self.groups for _ in range(span)]
        titles = [""] * (len(self.headers) - len(titles)) + titles
        return [f"{title} {header}".strip() for title, header in zip(titles, self.headers, strict=True)]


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
