"""The figures that a comparison table can show for a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from cilbench.protocols.errors import unknown
from cilbench.protocols.memory import MB
from cilbench.records.record import Record
from cilbench.reporting.cells import Spread, number


@dataclass(frozen=True)
class Column:
    header: str
    value: Callable[[Record], float | None]
    higher_is_better: bool | None = None
    """None for a cost, which is shown as a plain mean and not ranked."""
    unit: float = 1
    digits: int = 2

    def over(self, records: Sequence[Record]) -> Spread:
        return Spread.of([self.value(record) for record in records])

    def fields(self, name: str, records: Sequence[Record]) -> dict[str, float | None]:
        """For CSV and JSON."""
        mean, std = self.over(records)
        return {name: mean} if self.higher_is_better is None else {name: mean, f"{name}_std": std}

    def text(self, spread: Spread) -> str:
        if self.higher_is_better is not None:
            return spread.text(self.digits)
        return number(spread.mean and spread.mean / self.unit, self.digits)


def _megabytes(part: str) -> Callable[[Record], float]:
    return lambda record: getattr(record.footprint, f"{part}_bytes") / MB


COLUMNS = {
    "params": Column("#P", attrgetter("footprint.params"), unit=1e6),
    "last": Column("Last", attrgetter("summary.last"), True),
    "avg": Column("Avg", attrgetter("summary.avg"), True),
    "forgetting": Column("Forgetting", attrgetter("summary.forgetting"), False),
    "bwt": Column("BWT", attrgetter("summary.backward_transfer"), True),
    "old": Column("Old", lambda record: record.curve[-1].old, True),
    "new": Column("New", lambda record: record.curve[-1].new, True),
    "top5": Column("Top-5", lambda record: record.curve[-1].top5, True),
    "task_known": Column("Task known", lambda record: record.curve[-1].task_known, True),
    "head": Column("Head", lambda record: record.tasks[-1].head.top1, True),
    "nme": Column("NME", lambda record: nme.top1 if (nme := record.tasks[-1].nme) else None, True),
    "backbone_params": Column("#P backbones", attrgetter("footprint.backbone_params"), unit=1e6),
    "exemplars": Column("Exemplars", attrgetter("footprint.exemplars"), digits=0),
    "mb": Column("MB", _megabytes("total")),
    "extra_mb": Column("Extra MB", _megabytes("extra")),
    "flops": Column("GFLOPs", attrgetter("flops"), unit=1e9, digits=3),
    "peak_mb": Column("Peak MB", lambda record: record.peak_bytes and record.peak_bytes / MB, digits=0),
    "time": Column("Seconds", attrgetter("seconds"), digits=0),
}
DEFAULT_COLUMNS = ("params", "last", "avg")


def check_columns(names: Sequence[str]) -> None:
    for name in names:
        if name not in COLUMNS:
            raise unknown("column", name, COLUMNS)
