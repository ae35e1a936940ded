"""One HTML page that needs no other file: the tables, the figures, and the command behind each row."""

import base64
import io
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

from cilbench.protocols.published import Published
from cilbench.records.record import Record
from cilbench.records.study import Study
from cilbench.reporting.comparison import comparison_table
from cilbench.reporting.grouping import Arena, arenas
from cilbench.reporting.plots import figures, usual_kinds, write_figure
from cilbench.reporting.render import html_table

_DETAILS = ("old", "new", "forgetting", "nme", "task_known", "exemplars", "extra_mb", "mb", "flops", "peak_mb", "time")


def html_report(
    records: Sequence[Record], published: Sequence[Published], studies: Sequence[Study], rank_quoted: bool
) -> str:
    parts = ["<h2>Comparison</h2>", html_table(comparison_table(records, quoted=published, rank_quoted=rank_quoted))]
    for study in studies:
        parts += [f"<h2>Study: {escape(study.kind)} on {escape(study.protocol)}</h2>", html_table(study.table)]
    for arena in (found := arenas(records)):
        parts += _section(arena, usual_kinds(arena, found))
    template = files("cilbench.reporting").joinpath("report.html").read_text("utf-8")
    return Template(template).substitute(body="\n".join(parts))


def _section(arena: Arena, kinds: list[str]) -> Iterator[str]:
    records = [record for series in arena.series for record in series.records]
    yield f"<h2>{escape(arena.title)}</h2>"
    yield html_table(comparison_table(records, _DETAILS))
    for name, figure in figures(records, kinds):
        write_figure(figure, png := io.BytesIO(), "png")
        yield f'<img alt="{escape(name)}" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
    yield "<h3>Commands</h3><dl>"
    for series in arena.series:
        commands = "\n".join(record.command for record in series.records)
        machines = sorted({_machine(record) for record in series.records})
        yield f"<dt>{escape(series.label)}</dt>"
        yield f"<dd><pre>{escape(commands)}</pre><p>{escape('; '.join(machines))}</p></dd>"
    yield "</dl>"


def _machine(record: Record) -> str:
    found = record.environment
    return f"{found.get('gpu') or found.get('cpu')}, torch {found.get('torch')}, cilbench {found.get('cilbench')}"
