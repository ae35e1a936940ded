"""The tables of the studies, from finished records."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from cilbench.protocols.memory import COUNTS, MB, MB_NOTE, Count
from cilbench.records.record import Record
from cilbench.records.table import Table
from cilbench.reporting.captions import conditions_of, seeds_sentence, sentences
from cilbench.reporting.cells import TIMES, cells, number
from cilbench.reporting.columns import COLUMNS
from cilbench.reporting.grouping import Arena, Series, arenas, grouped


@dataclass(frozen=True)
class AtBudget:
    """One method at one budget: its runs, or why there are none."""

    method: str
    title: str
    budget_bytes: int
    records: Sequence[Record] = ()
    note: str = ""


def epc_table(records: Sequence[Record]) -> Table:
    (arena,) = arenas(records)
    references = [series for series in arena.series if series.setup.protocol.exemplars is None]
    with_exemplars = [series for series in arena.series if series not in references]
    rows, data = [], []
    for series in with_exemplars + references:
        rule = series.setup.protocol.exemplars
        row, texts = _figures(series.records, ("last", "avg", "extra_mb", "mb"))
        row = {"method": series.setup.method.name, "epc": rule and rule.count} | row
        for reference in references if with_exemplars else ():
            against = _against(series, reference) if rule else dict.fromkeys(_against(reference, reference))
            row |= {f"{name}_vs_{reference.setup.method.name}": value for name, value in against.items()}
            texts += [_shown(name, value) for name, value in against.items()]
        rows.append(cells(series.label_without_memory, row["epc"], *texts))
        data.append(row)
    compared = references if with_exemplars else []
    explanation = (
        f"Δ: the gain in accuracy. Saved: the storage, extra and in total with the model; 2.0{TIMES} means none, but "
        "twice as much."
    )
    arena.names_exemplars = False
    return _table(
        "Accuracy (%) and storage by exemplars per class (EPC). Extra is exemplars and statistics.",
        [arena],
        explanation * bool(compared),
        headers=["Method", "EPC", "Last", "Avg", "Extra MB", "Total MB"]
        + ["Δ Last", "Δ Avg", "Extra saved", "Total saved"] * len(compared),
        groups=[(f"Against {reference.label}", 4) for reference in compared],
        rows=rows,
        text_columns=2,
        rule_before=len(with_exemplars),
        data=data,
    )


def _shown(name: str, value: float | None) -> str:
    if value is None or name.startswith("gain"):
        return number(value, signed=True)
    ratio = 1 - value / 100
    return f"{value:.1f}%" if value >= 0 else f"{ratio:,.{1 if ratio < 100 else 0}f}{TIMES}"


def _table(lead: str, found: Sequence[Arena], footnote: str, **content: Any) -> Table:
    seeds, said = {len(series.records) for arena in found for series in arena.series}, conditions_of(found)
    titles = " and ".join(arena.title for arena in found)
    return Table(
        lead=lead,
        caption=sentences(lead, f"{titles}.", seeds_sentence(seeds), said.caption),
        footnote=sentences(footnote, said.footnote),
        details=sentences(MB_NOTE, said.details),
        **content,
    )


def budget_table(results: Sequence[AtBudget], count: Count) -> Table:
    rows, data = [], []
    for own in grouped(results, lambda result: result.method).values():
        areas = _areas(own)
        for result in own:
            row, texts = _figures(result.records, ("exemplars", "last", "avg"))
            used = result.records[0].footprint.counted(count) / MB if result.records else None
            sizes = {"budget_mb": result.budget_bytes / MB, "used_mb": used}
            data.append({"method": result.method, "count": count} | sizes | row | areas | {"note": result.note})
            shown = [number(value, 3) if result is own[0] else "" for value in areas.values()]
            flag = "does not fit" if not result.records else result.note
            title = next((each.records[0].setup.method.title for each in own if each.records), result.title)
            rows.append(cells(title, flag, *map(number, sizes.values()), *texts, *shown))
    found = arenas([record for result in results for record in result.records])
    for arena in found:
        arena.names_exemplars = False
    unfit = [f"{result.note}." for result in results if result.note and not result.records]
    return _table(
        f"Accuracy (%) at equal memory, counting {COUNTS[count]}.",
        found,
        sentences("AUC-A and AUC-L: the area under Avg and Last, for methods that fit in every budget.", *unfit),
        headers=["Method", "Note", "Budget MB", "Used MB", "Exemplars", "Last", "Avg", "AUC-A", "AUC-L"],
        text_columns=2,
        rows=rows,
        data=data,
    )


def area_under(budgets_mb: Sequence[float], accuracies: Sequence[float]) -> float:
    """The survey's AUC: trapezoids, with accuracies in percent taken as fractions. Its unit is MB."""
    points = sorted(zip(budgets_mb, accuracies, strict=True))
    return sum((right - left) * (low + high) / 200 for (left, low), (right, high) in pairwise(points))


def _areas(own: Sequence[AtBudget]) -> dict[str, float | None]:
    if len(own) < 2 or not all(result.records for result in own):
        return {"auc_a": None, "auc_l": None}
    budgets = [result.budget_bytes / MB for result in own]
    return {
        area: area_under(budgets, [_mean(result.records, column) for result in own])
        for area, column in (("auc_a", "avg"), ("auc_l", "last"))
    }


def _figures(records: Sequence[Record], names: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    row: dict[str, Any] = {"n": len(records)}
    for name in names:
        row |= COLUMNS[name].fields(name, records)
    return row, [COLUMNS[name].text(COLUMNS[name].over(records)) for name in names]


def _mean(records: Sequence[Record], column: str) -> float:
    return COLUMNS[column].over(records).mean or 0.0


def _against(series: Series, reference: Series) -> dict[str, float | None]:
    def saving(column: str) -> float | None:
        theirs = _mean(reference.records, column)
        return 100 * (1 - _mean(series.records, column) / theirs) if theirs else None

    gains = {f"gain_{name}": _mean(series.records, name) - _mean(reference.records, name) for name in ("last", "avg")}
    return {**gains, "saving_extra": saving("extra_mb"), "saving_total": saving("mb")}
