"""`--quoted FILE.csv`: figures that the user has taken from other papers."""

import re
from pathlib import Path

from cilbench.protocols.errors import UsageError
from cilbench.protocols.published import Published
from cilbench.protocols.schedule import Schedule
from cilbench.spreadsheets import read_rows

_HEADERS = {
    "method": ("method",),
    "title": ("title",),
    "protocol": ("protocol",),
    "last": ("last",),
    "avg": ("avg", "average"),
    "params_millions": ("paramsmillions", "params", "p"),
    "backbone": ("backbone",),
    "augmentation": ("augmentation",),
    "exemplars": ("exemplars",),
    "source": ("source",),
}
_NO_VALUE = ("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "nan", "null", "none")


def read_quoted(path: Path) -> list[Published]:
    rows = read_rows(path.expanduser(), _HEADERS, required=("method", "protocol"))
    if not rows:
        raise UsageError(f"{path} needs rows under a header with 'method', 'protocol', and 'last' or 'avg'")
    figures: dict[tuple[str, ...], Published] = {}
    for number, row in rows:
        try:
            figure = _figure(row, path.name)
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        if figures.setdefault((figure.title, figure.protocol, figure.source, figure.conditions), figure) != figure:
            raise UsageError(f"{path}, line {number}: {figure.title} on {figure.protocol} has other figures above")
    scores = [score for figure in figures.values() for score in (figure.last, figure.avg) if score is not None]
    if max(scores) <= 1:
        raise UsageError(f"{path}: no accuracy is above 1; give them in percent")
    return list(figures.values())


def _figure(row: dict[str, str], file_name: str) -> Published:
    last, avg = (_number(row, name, "%", 100) for name in ("last", "avg"))
    if not row["method"] or (last is None and avg is None):
        raise UsageError("a row needs a method, and last or avg")
    return Published(
        method=row["method"].lower(),
        title=row.get("title") or row["method"],
        protocol=Schedule.parse(row["protocol"]).name,
        params_millions=_number(row, "params_millions", "M", 100_000),
        last=last,
        avg=avg,
        source=row.get("source") or file_name,
        is_users=True,
        **{name: row.get(name, "") for name in ("backbone", "augmentation", "exemplars")},
    )


def _number(row: dict[str, str], name: str, unit: str, most: float) -> float | None:
    text = row.get(name, "")
    if text.lower() in _NO_VALUE:
        return None
    # A comma is a decimal mark unless three digits follow it, when it could as well mark thousands.
    found = re.fullmatch(rf"\+?(\d+\.?\d*|\.\d+|\d+,(?!\d{{3}}\b)\d+)([eE][+-]?\d\d?)?\s*{unit}?", text)
    value = found and float(found[1].replace(",", ".") + (found[2] or ""))
    if value is None or value > most:
        raise UsageError(f"{name} is '{text}', not one number from 0 to {most:,} (in {unit})")
    return value
