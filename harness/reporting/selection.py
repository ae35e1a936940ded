"""Picks the records and quoted figures that a table, plot or report is about."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

from cilbench.protocols.errors import UsageError, unknown
from cilbench.protocols.published import Published, published_figures
from cilbench.protocols.schedule import Schedule
from cilbench.records.record import Record, Setup, finished_records
from cilbench.reporting.quoted import read_quoted

log = logging.getLogger(__name__)

_ANY = object()
"""The value of a condition that does not apply to a run, which then passes."""
_CONDITIONS: dict[str, Callable[[Setup], object]] = {
    "epc": lambda setup: rule.quota(setup.protocol.classes) if (rule := setup.protocol.exemplars) else _ANY,
    "seed": lambda setup: setup.seed,
    "order_seed": lambda setup: setup.class_order_seed,
    "precision": lambda setup: setup.precision,
    "backbone": lambda setup: setup.protocol.backbone,
    "augment": lambda setup: setup.protocol.augment,
    "epochs_scale": lambda setup: setup.epochs_scale,
    "validation": lambda setup: setup.data.validation,
    "data": lambda setup: setup.data.name,
    "tuned": lambda setup: setup.method.tuned,
    "version": lambda setup: setup.method.version,
}


@dataclass(frozen=True)
class Choice:
    """Naming no protocols or methods takes all. Those named come in the order given."""

    protocols: Sequence[str] = ()
    methods: Sequence[str] = ()
    where: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    all_versions: bool = False
    published: bool = False
    quoted: Path | None = None


def select(out: Path, choice: Choice) -> tuple[list[Record], list[Published]]:
    protocols = [Schedule.parse(name).name for name in choice.protocols]
    figures = quoted_figures(choice)
    records = sorted(finished_records(out.expanduser()), key=_natural_order)
    if not records and not figures:
        raise UsageError(f"no finished runs in {out}")
    methods = [_method_name(reference, records) for reference in choice.methods]
    known = {record.setup.protocol.name for record in records} | {figure.protocol for figure in figures}
    _check_known("protocol", protocols, known, out)
    _check_known("method", methods, _names(records, figures), out)
    rename = {_method_name(reference, records): title for reference, title in choice.rename.items()}
    _check_known("method to rename", list(rename), _names(records, figures), out)

    def in_order(items: list[Any], names: Callable[[Any], tuple[str, str]]) -> list[Any]:
        places = [(_place(protocol, protocols), _place(method, methods)) for protocol, method in map(names, items)]
        return [items[row] for row in sorted(range(len(items)), key=places.__getitem__) if -1 not in places[row]]

    records = in_order(records, lambda record: (record.setup.protocol.name, record.setup.method.name))
    figures = in_order(figures, lambda figure: (figure.protocol, figure.method))
    if not records and not figures:
        raise UsageError(f"no results in {out} for those methods on those protocols")
    records = meeting(_from_named_files(records, choice.methods, methods), choice.where)
    if not choice.all_versions and "version" not in choice.where:
        records = _newest_versions(records)
    pretrained = {record.setup.protocol.name for record in records if record.setup.protocol.pretrained}
    ran = {(record.setup.protocol.name, record.setup.method.name) for record in records}

    def suits(figure: Published) -> bool:
        is_asked_for = bool(methods) and (figure.protocol, figure.method) not in ran
        return not figure.is_on_vit or figure.protocol in pretrained or is_asked_for

    figures = list(filter(suits, figures))
    if records and not protocols:
        measured = {record.setup.protocol.name for record in records}
        figures = [figure for figure in figures if figure.is_users or figure.protocol in measured]
    elif not protocols and not methods:  # all that we quote would fill pages
        figures = [figure for figure in figures if figure.is_users or figure.source == figures[0].source]
    return renamed(records, figures, rename)


def quoted_figures(choice: Choice) -> list[Published]:
    return (published_figures() if choice.published else []) + (read_quoted(choice.quoted) if choice.quoted else [])


def renamed(
    records: Sequence[Record], figures: Sequence[Published], titles: Mapping[str, str]
) -> tuple[list[Record], list[Published]]:
    return (
        [
            record.retitled(titles[name]) if (name := record.setup.method.name) in titles else record
            for record in records
        ],
        [figure.model_copy(update={"title": titles.get(figure.method, figure.title)}) for figure in figures],
    )


def meeting(records: list[Record], where: Mapping[str, Sequence[Any]]) -> list[Record]:
    for name, wanted in where.items():
        values = list(map(_reader(name, records), (record.setup for record in records)))
        there = list({str(value): value for value in values if value is not _ANY}.values())
        for one in wanted:
            if not any(_equal(value, one) for value in there):
                listed = ", ".join(map(str, there[:12])) or "none"
                raise UsageError(f"no run has {name}={one}; the values are: {listed}")
        passing = {str(value) for value in there if any(_equal(value, one) for one in wanted)}
        records = [
            record for record, value in zip(records, values, strict=True) if value is _ANY or str(value) in passing
        ]
    return records


def _reader(name: str, records: Sequence[Record]) -> Callable[[Setup], object]:
    if condition := _CONDITIONS.get(name.replace("-", "_")):
        return condition
    known = {f"{record.setup.method.name}.{setting}" for record in records for setting in record.setup.method.settings}
    if name not in known:
        raise unknown("condition", name, [*_CONDITIONS, *(known if "." in name else ())])
    method, _, setting = name.partition(".")
    return lambda setup: setup.method.settings.get(setting) if setup.method.name == method else _ANY


def _equal(value: object, wanted: object) -> bool:
    try:
        return float(str(value)) == float(str(wanted))
    except ValueError:
        return str(value).lower().replace(" ", "") == str(wanted).lower().replace(" ", "")


def _newest_versions(records: list[Record]) -> list[Record]:
    lineages = [record.lineage for record in records]
    by_age = sorted(zip(lineages, records, strict=True), key=lambda pair: pair[1].last_wanted)
    newest = {lineage: record.setup.method.code for lineage, record in by_age}
    is_newest = [record.setup.method.code == newest[lineage] for lineage, record in zip(lineages, records, strict=True)]
    if older := [name for (name, _), kept in zip(lineages, is_newest, strict=True) if not kept]:
        names = ", ".join(dict.fromkeys(older))
        log.warning("left out %d runs of older versions of %s; --all-versions shows them", len(older), names)
    return list(compress(records, is_newest))


def _from_named_files(records: list[Record], references: Sequence[str], names: Sequence[str]) -> list[Record]:
    """Two files may each have a class of one name. A file that no run came from may be a renamed one."""
    wanted = {(name, Path(reference).name) for name, reference in zip(names, references, strict=True)}
    found = wanted & {record.lineage for record in records} if any(".py:" in each for each in references) else set()
    by_file = {name for name, _ in found} - {name for name, _ in wanted - found}
    return [record for record in records if record.setup.method.name not in by_file or record.lineage in found]


def _method_name(reference: str, records: Sequence[Record]) -> str:
    """Takes `run`'s spellings too, without importing any file."""
    path, _, class_name = reference.rpartition(":")
    if not path.endswith(".py"):
        is_exact = any(record.setup.method.name == reference for record in records)
        return reference if is_exact else reference.lower()
    lineages = (record.lineage for record in records)
    return next((name for name, file in lineages if file == Path(reference).name), class_name.lower())


def _names(records: Sequence[Record], figures: Sequence[Published]) -> set[str]:
    return {record.setup.method.name for record in records} | {figure.method for figure in figures}


def _check_known(kind: str, names: Sequence[str], known: set[str], out: Path) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"no results in {out}: {unknown(kind, name, known)}")


def _natural_order(record: Record) -> tuple[str, str, str, int, int]:
    protocol, method, rule = record.setup.protocol, record.setup.method, record.setup.protocol.exemplars
    return protocol.name, method.name, rule.per if rule else "", -rule.count if rule else 0, len(method.changed)


def _place(name: str, order: Sequence[str]) -> int:
    return 0 if not order else order.index(name) if name in order else -1
