"""Picks the records and quoted figures that a table, plot or report is about."""

from collections.abc import Sequence
from pathlib import Path

from cilbench.protocols.errors import UsageError, unknown
from cilbench.protocols.published import Published, published_figures
from cilbench.protocols.schedule import Schedule
from cilbench.records.record import Record, finished_records


def select(
    out: Path, protocols: Sequence[str] = (), methods: Sequence[str] = (), published: bool = False
) -> tuple[list[Record], list[Published]]:
    """In the order in which protocols and methods are named. Naming none takes all that have runs."""
    protocols = [Schedule.parse(name).name for name in protocols]
    records, figures = finished_records(out.expanduser()), published_figures() if published else []
    records.sort(key=_natural_order)
    if not records and not figures:
        raise UsageError(f"no finished runs in {out}")
    if figures and records and not protocols:
        measured = {record.setup.protocol.name for record in records}
        figures = [figure for figure in figures if figure.protocol in measured]
    keys = [(record.setup.protocol.name, record.setup.method.name) for record in records]
    quoted_keys = [(figure.protocol, figure.method) for figure in figures]
    for kind, names, part in (("protocol", protocols, 0), ("method", methods, 1)):
        known = {key[part] for key in keys + quoted_keys}
        for name in names:
            if name not in known:
                raise UsageError(f"no results in {out}: {unknown(kind, name, known)}")

    def chosen(pairs: list[tuple[str, str]]) -> list[int]:
        wanted = [row for row, (p, m) in enumerate(pairs) if p in (protocols or [p]) and m in (methods or [m])]
        return sorted(wanted, key=lambda row: (_place(pairs[row][0], protocols), _place(pairs[row][1], methods)))

    records, figures = [records[row] for row in chosen(keys)], [figures[row] for row in chosen(quoted_keys)]
    if not records and not figures:
        raise UsageError(f"no results in {out} for those methods on those protocols")
    return records, figures


def _natural_order(record: Record) -> tuple[str, str, str, int, int]:
    protocol, method, rule = record.setup.protocol, record.setup.method, record.setup.protocol.exemplars
    return protocol.name, method.name, rule.per if rule else "", -rule.count if rule else 0, len(method.changed)


def _place(name: str, order: Sequence[str]) -> int:
    return order.index(name) if order else 0
