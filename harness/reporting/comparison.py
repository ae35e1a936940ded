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
from cilbench.reporting.captions import conditions_of, seeds_sentence, sentences
from cilbench.reporting.cells import MISSING, Spread, cells, number, ranks
from cilbench.reporting.columns import COLUMNS, DEFAULT_COLUMNS, check_columns
from cilbench.reporting.grouping import Arena, Series, arenas, grouped

Rows = dict[str, dict[str, Any]]
"""One arena's figures, by the label of their row."""


def comparison_table(
    records: Sequence[Record],
    columns: Sequence[str] = DEFAULT_COLUMNS,
    quoted: Sequence[Published] = (),
    versus: str | None = None,
    rank_quoted: bool = False,
    lead: str = "",
) -> Table:
    check_columns(columns)
    names = {record.setup.method.name for record in records}
    if versus and versus not in names:
        raise unknown("method to compare with", versus, names)
    measured = arenas(records)
    seeds = {len(series.records) for arena in measured for series in arena.series}
    compared = [name for name in columns if versus and COLUMNS[name].higher_is_better is not None]
    headers = [COLUMNS[name].header for name in columns] + [f"Δ {COLUMNS[name].header}" for name in compared]
    headers += ["n"] * (len(seeds) > 1)

    blocks = [
        (arena, {series.label: _measured_row(arena, series, columns, compared, versus) for series in arena.series})
        for arena in measured
    ]
    labels = _in_order([list(rows) for _, rows in blocks])
    measured_rows, sources = len(labels), _sources(quoted)
    for figure in quoted:
        place = list(sources).index(figure.source) + 1
        label = f"{figure.title}†" + f" [{place}]" * (len(sources) > 1) + _variant(figure, quoted)
        row = _quoted_row(figure)
        if _rows_for(figure, blocks, rank_quoted).setdefault(label, row) != row:
            raise UsageError(f"two quoted rows on {figure.protocol} would both be called {label}")
        labels += [label] * (label not in labels)

    shown = [_cells(rows, columns, compared, len(seeds) > 1, rank_quoted) for _, rows in blocks]
    empty, said = [Cell(MISSING)] * len(headers), conditions_of(measured)
    lead = lead or "Accuracy (%)" + (" and parameters (#P, millions)." if "params" in "".join(columns) else ".")
    is_ranked = any(cell.rank is not None for block in shown for row in block.values() for cell in row)
    return Table(
        headers=["Method", *headers * len(blocks)],
        groups=[(arena.title, len(headers)) for arena, _ in blocks],
        rows=[[Cell(label), *(cell for block in shown for cell in block.get(label, empty))] for label in labels],
        rule_before=measured_rows,
        lead=lead,
        caption=sentences(lead, seeds_sentence(seeds), said.caption),
        footnote=sentences(
            f"Δ: mean difference from {versus} over shared seeds, with its 95% confidence interval." if versus else "",
            said.footnote,
            _quoted_note(sources, ranked=rank_quoted or not measured),
        ),
        details=sentences(
            "Best in bold, second underlined." * is_ranked,
            MB_NOTE * any("mb" in name for name in columns),
            said.details,
        ),
        label="tab:" + "+".join(dict.fromkeys(arena.schedule.name for arena, _ in blocks)),
        data=[row for _, rows in blocks for row in rows.values()],
    )


def _in_order(lists: list[list[str]]) -> list[str]:
    """A label that only a later list has comes after the one that it follows there."""
    merged: list[str] = []
    for own in lists:
        at = next((merged.index(label) for label in own if label in merged), len(merged))
        for label in own:
            if label not in merged:
                merged.insert(at, label)
            at = merged.index(label) + 1
    return merged


def _rows_for(figure: Published, blocks: list[tuple[Arena, Rows]], rank_quoted: bool) -> Rows:
    """Ours share no column with runs that left the standard protocol, unless the user asks for that."""
    namesakes = [block for block in blocks if block[0].schedule.name == figure.protocol]
    for arena, rows in sorted(namesakes, key=lambda block: len(block[0].departures)):
        if not arena.departures or figure.is_users or rank_quoted:
            return rows
    blocks.append((Arena(Schedule.parse(figure.protocol)), {}))
    return blocks[-1][1]


def _sources(quoted: Sequence[Published]) -> dict[str, str]:
    """Each with the conditions that all its figures share."""
    shared = {}
    for source, own in grouped(quoted, lambda figure: figure.source).items():
        each = [figure.conditions.split(", ") for figure in own]
        shared[source] = ", ".join(fact for fact in each[0] if all(fact in facts for facts in each))
    return shared


def _variant(figure: Published, quoted: Sequence[Published]) -> str:
    """What tells it from the same source's other figures for that method and protocol."""
    twins = [
        each
        for each in quoted
        if (each.title, each.source, each.protocol) == (figure.title, figure.source, figure.protocol)
    ]
    own = [
        fact for fact in figure.conditions.split(", ") if any(fact not in twin.conditions.split(", ") for twin in twins)
    ]
    return f" ({', '.join(own)})" if own else ""


def _quoted_note(sources: dict[str, str], ranked: bool) -> str:
    listed = [
        f"[{place}] " * (len(sources) > 1) + source + (f": {conditions}." if conditions else ".")
        for place, (source, conditions) in enumerate(sources.items(), start=1)
    ]
    return sentences(
        f"† Quoted, not measured{'' if ranked else ', and not ranked with measured rows'}.", *listed
    ) * bool(sources)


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
        "version": setup.method.version,
        "tuned": setup.method.tuned,
        "departures": ", ".join(arena.departures),
        "backbone": setup.protocol.backbone,
        "augmentation": setup.protocol.augment,
        "exemplar_rule": str(setup.protocol.exemplars or "none"),
        "data": setup.data.fingerprint,
    }


def _cells(
    rows: Rows, columns: Sequence[str], compared: Sequence[str], with_n: bool, rank_quoted: bool
) -> dict[str, list[Cell]]:
    is_measured = any(not row["quoted"] for row in rows.values())
    # With nothing measured beside them, the figures of one source are ranked among themselves.
    rivals = grouped(rows, lambda label: None if rank_quoted else rows[label].get("source"))
    block: dict[str, list[Cell]] = {label: [] for label in rows}
    for name in columns:
        column = COLUMNS[name]
        for source, labels in rivals.items():
            is_ranked = column.higher_is_better is not None and not (source and is_measured)
            values = [rows[label].get(name) if is_ranked else None for label in labels]
            for label, rank in zip(labels, ranks(values, bool(column.higher_is_better)), strict=True):
                block[label].append(
                    Cell(column.text(Spread(rows[label].get(name), rows[label].get(f"{name}_std"))), rank)
                )
    for label, row in rows.items():
        for name in compared:
            mean, margin = row.get(f"{name}_diff"), row.get(f"{name}_diff_ci95")
            interval = "" if mean is None or margin is None else f" [{mean - margin:+z.2f}, {mean + margin:+z.2f}]"
            block[label].append(Cell(number(mean, signed=True) + interval))
        block[label] += cells(row["n"]) * with_n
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
