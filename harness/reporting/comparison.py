"""The comparison table: methods as rows, protocols as groups of columns."""

import math
from collections.abc import Sequence
from typing import Any

from cilbench.protocols.errors import UsageError, unknown
from cilbench.protocols.memory import MB_NOTE
from cilbench.protocols.published import Published
from cilbench.protocols.schedule import Schedule
from cilbench.records.record import Record
from cilbench.records.table import Cell, Table
from cilbench.reporting.cells import MISSING, Spread, number, ranks
from cilbench.reporting.columns import COLUMNS, DEFAULT_COLUMNS
from cilbench.reporting.grouping import Arena, Series, arenas

Block = dict[str, list[Cell]]
"""One arena's cells, by the label of their row."""


def comparison_table(
    records: Sequence[Record],
    columns: Sequence[str] = DEFAULT_COLUMNS,
    published: Sequence[Published] = (),
    versus: str | None = None,
) -> Table:
    for name in columns:
        if name not in COLUMNS:
            raise unknown("column", name, COLUMNS)
    names = {record.setup.method.name for record in records}
    if versus and versus not in names:
        raise unknown("method to compare with", versus, names)
    measured = arenas(records)
    with_n = any(len(series.records) > 1 for arena in measured for series in arena.series)
    compared = [name for name in columns if versus and COLUMNS[name].higher_is_better is not None]
    headers = [COLUMNS[name].header for name in columns] + [f"Δ {COLUMNS[name].header}" for name in compared]
    headers += ["n"] * with_n

    blocks: list[tuple[Arena, Block]] = []
    data: list[dict[str, Any]] = []
    for arena in measured:
        rows = [_measured_row(arena, series, columns, compared, versus) for series in arena.series]
        blocks.append((arena, _measured_block(arena, rows, columns, compared, with_n)))
        data += rows
    labels = list(dict.fromkeys(label for _, block in blocks for label in block))
    measured_rows = len(labels)

    sources: dict[str, int] = {}
    for figure in published:
        # A quoted figure never shares a column with runs that left the standard protocol.
        block = next(
            (own for arena, own in blocks if arena.schedule.name == figure.protocol and not arena.departures), None
        )
        if block is None:
            blocks.append((Arena(Schedule.parse(figure.protocol)), block := {}))
        label = f"{figure.title}† [{sources.setdefault(f'{figure.source}: {figure.conditions}', len(sources) + 1)}]"
        data.append(row := _quoted_row(figure))
        block[label] = [Cell(COLUMNS[name].text(Spread(row.get(name), None))) for name in columns]
        block[label] += [Cell(MISSING)] * (len(headers) - len(columns))
        labels += [label] * (label not in labels)

    empty = [Cell(MISSING)] * len(headers)
    return Table(
        headers=["Method", *headers * len(blocks)],
        groups=[(arena.title, len(headers)) for arena, _ in blocks],
        rows=[[Cell(label), *(cell for _, block in blocks for cell in block.get(label, empty))] for label in labels],
        rule_before=measured_rows,
        caption=_caption(measured, columns, with_n, versus, sources),
        data=data,
    )


def paired_difference(
    column: str, runs: Sequence[Record], reference: Sequence[Record]
) -> tuple[float | None, float | None, int]:
    """The mean difference over the seeds that both have, half of its 95% t interval, and the number of pairs."""
    value = COLUMNS[column].value
    theirs = {(record.setup.seed, record.setup.class_order_seed): value(record) for record in reference}
    pairs = [(value(record), theirs.get((record.setup.seed, record.setup.class_order_seed))) for record in runs]
    differences = [own - other for own, other in pairs if own is not None and other is not None]
    mean, std = Spread.of(differences)
    if std is None:
        return mean, None, len(differences)
    from scipy.special import stdtrit  # only this option pays for SciPy's start-up

    return mean, float(stdtrit(len(differences) - 1, 0.975)) * std / math.sqrt(len(differences)), len(differences)


def _reference(arena: Arena, series: Series, versus: str) -> Series | None:
    """The named method's series that is most like this one: in exemplars and class order, and least altered."""

    def distance(other: Series) -> tuple[bool, ...]:
        rule = other.setup.protocol.exemplars
        return (
            other.fixed_order != series.fixed_order,
            rule != series.setup.protocol.exemplars,
            bool(other.setup.method.changed),
        )

    candidates = sorted((other for other in arena.series if other.setup.method.name == versus), key=distance)
    if len(candidates) > 1 and distance(candidates[0]) == distance(candidates[1]):
        raise UsageError(
            f"--versus {versus} is ambiguous for {series.label}: {candidates[0].label} or {candidates[1].label}"
        )
    return candidates[0] if candidates and candidates[0] is not series else None


def _measured_row(
    arena: Arena, series: Series, columns: Sequence[str], compared: Sequence[str], versus: str | None
) -> dict[str, Any]:
    setup = series.setup
    row: dict[str, Any] = {"method": setup.method.name, "protocol": setup.protocol.name, "n": len(series.records)}
    for name in dict.fromkeys([*DEFAULT_COLUMNS, *columns]):
        row |= COLUMNS[name].fields(name, series.records)
    row["params"] = round(row["params"])
    reference = _reference(arena, series, versus) if versus else None
    for name in compared:
        mean, margin, pairs = paired_difference(name, series.records, reference.records if reference else [])
        row |= {f"{name}_diff": mean, f"{name}_diff_ci95": margin, "pairs": pairs}
    return row | {
        "label": series.label,
        "seeds": [record.setup.seed for record in series.records],
        "quoted": False,
        "tuned": setup.method.tuned,
        "departures": ", ".join(arena.departures),
        "backbone": setup.protocol.backbone,
        "augmentation": setup.protocol.augment,
        "exemplar_rule": str(setup.protocol.exemplars or "none"),
        "data": setup.data.fingerprint,
    }


def _measured_block(
    arena: Arena, rows: list[dict[str, Any]], columns: Sequence[str], compared: Sequence[str], with_n: bool
) -> Block:
    block: Block = {series.label: [] for series in arena.series}
    for name in columns:
        column = COLUMNS[name]
        ranked = [None if column.higher_is_better is None else row[name] for row in rows]
        for row, rank in zip(rows, ranks(ranked, bool(column.higher_is_better)), strict=True):
            block[row["label"]].append(Cell(column.text(Spread(row[name], row.get(f"{name}_std"))), rank))
    for row in rows:
        for name in compared:
            mean, margin = row[f"{name}_diff"], row[f"{name}_diff_ci95"]
            interval = "" if margin is None else f" [{mean - margin:+z.2f}, {mean + margin:+z.2f}]"
            block[row["label"]].append(Cell(number(mean, signed=True) + interval))
        block[row["label"]] += [Cell(str(row["n"]))] * with_n
    return block


def _quoted_row(figure: Published) -> dict[str, Any]:
    return {
        "method": figure.method,
        "protocol": figure.protocol,
        "n": None,
        "params": figure.params_millions and round(figure.params_millions * 1e6),
        "last": figure.last,
        "avg": figure.avg,
        "label": figure.title,
        "quoted": True,
        "backbone": figure.backbone,
        "augmentation": figure.augmentation,
        "exemplar_rule": figure.exemplars,
        "source": figure.source,
    }


def _caption(
    measured: Sequence[Arena], columns: Sequence[str], with_n: bool, versus: str | None, sources: dict[str, int]
) -> str:
    sentences = ["Accuracy in %" + (", #P in millions." if any("params" in name for name in columns) else ".")]
    if any(name.endswith("mb") for name in columns):
        sentences.append(MB_NOTE)
    if measured:
        sentences.append("Mean ± standard deviation over n seeds." if with_n else "One seed each.")
    if any(len(arena.series) > 1 for arena in measured):
        sentences.append("Best in bold, second underlined.")
    if versus:
        sentences.append(f"Δ: mean difference from {versus} over shared seeds, with its 95% confidence interval.")
    sentences += [arena.description() for arena in measured]
    if sources:
        sentences += ["† Quoted, not measured, and not ranked.", *(f"[{n}] {text}." for text, n in sources.items())]
    return " ".join(sentences)
