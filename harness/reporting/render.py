"""Writes a table in each format. Whatever a cell holds stays text."""

import csv
import html
import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text
from tabulate import tabulate

from cilbench.files import write_text
from cilbench.protocols.values import digest
from cilbench.records.table import Cell, Table
from cilbench.reporting.cells import Format
from cilbench.reporting.latex import latex, latex_file, tabular

_MOST_STYLED_ROWS = 200
"""Rich takes about a millisecond a row."""


def print_table(table: Table, format: Format) -> None:
    if format != "rich" or len(table.rows) > _MOST_STYLED_ROWS:
        print(_WRITERS[format](table), end="")
        return
    console, grid = Console(highlight=False), _rich(table)
    # Wider than the terminal rather than with digits cut off.
    width = console.measure(grid, options=console.options.update(width=10_000)).maximum
    Console(width=max(width, console.width)).print(grid)
    console.print(Text(table.all_text, style="dim"), soft_wrap=True)


def save_table(table: Table, stem: Path) -> Path:
    """Writes the LaTeX file, whose path it returns, and Markdown, CSV and JSON beside it."""
    files = {
        "tex": latex_file(table),
        "md": markdown(table),
        "csv": _csv(table),
        "json": _json(table),
    }
    for suffix, text in files.items():
        write_text(stem.with_name(f"{stem.name}.{suffix}"), text)
    return stem.with_name(f"{stem.name}.tex")


def free_stem(table: Table, stem: Path) -> Path:
    """`stem`, unless a table of other data lies there: two of the user's datasets have one protocol's name."""

    def data_of(rows: list[dict[str, Any]]) -> list[str]:
        return sorted({row["data"] for row in rows})

    with suppress(OSError, ValueError, KeyError, TypeError):
        if data_of(json.loads(stem.with_name(f"{stem.name}.json").read_bytes())) != data_of(table.data):
            return stem.with_name(f"{stem.name}-{digest(data_of(table.data))[:6]}")
    return stem


def markdown_text(text: str) -> str:
    return html.escape(re.sub(r"[\\`*_\[\]|$~#]", r"\\\g<0>", text).replace("\n", " "), quote=False)


def markdown(table: Table) -> str:
    rows = [[_marked(cell, markdown_text, "**%s**", "<u>%s</u>") for cell in row] for row in table.rows]
    headers = [markdown_text(header) for header in table.flat_headers()]
    align = ["left"] * table.text_columns + ["right"] * (len(headers) - table.text_columns)
    grid = tabulate(rows, headers, "pipe", disable_numparse=True, colalign=align)
    return f"{grid}\n\n{markdown_text(table.all_text)}\n"


def html_table(table: Table) -> str:
    def line(tag: str, texts: list[str], kind: str = "") -> str:
        kinds = ["text"] * table.text_columns + ["number"] * (len(texts) - table.text_columns)
        inside = "".join(f'<{tag} class="{own}">{text}</{tag}>' for own, text in zip(kinds, texts, strict=True))
        return f'<tr class="{kind}">{inside}</tr>'

    lead = "<td></td>" * (len(table.headers) - sum(span for _, span in table.groups))
    titles = "".join(f'<th class="group" colspan="{span}">{html.escape(title)}</th>' for title, span in table.groups)
    head = (titles and f"<tr>{lead}{titles}</tr>") + line("th", [html.escape(header) for header in table.headers])
    rows = [[_marked(cell, html.escape, "<b>%s</b>", "<u>%s</u>") for cell in row] for row in table.rows]
    body = "".join(line("td", row, "rule" * (number == table.rule_before)) for number, row in enumerate(rows))
    grid = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
    return f'<div class="wide">{grid}</div><p>{html.escape(table.all_text)}</p>'


def _marked(cell: Cell, escape: Callable[[str], str], best: str, second: str) -> str:
    return {0: best, 1: second, None: "%s"}[cell.rank] % escape(cell.text)


def _plain(table: Table) -> str:
    rows = [table.flat_headers(), *([cell.text for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'<' if at < table.text_columns else '>'}{width}}}" for at, width in enumerate(widths))
    return "".join(line.format(*row).rstrip() + "\n" for row in rows) + f"{table.all_text}\n"


def _rich(table: Table) -> RichTable:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False)
    titles = [title if not column else "" for title, span in table.groups for column in range(span)]
    titles = [""] * (len(table.headers) - len(titles)) + titles
    for column, (title, header) in enumerate(zip(titles, table.headers, strict=True)):
        text = Text(f"{title}\n{header}" if table.groups else header)
        grid.add_column(text, justify="left" if column < table.text_columns else "right", no_wrap=True)
    for number, row in enumerate(table.rows):
        texts = (Text(cell.text, style={0: "bold", 1: "underline", None: ""}[cell.rank]) for cell in row)
        grid.add_row(*texts, end_section=number + 1 == table.rule_before)
    return grid


def _csv(table: Table) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        value = " ".join(map(str, value)) if isinstance(value, list) else value
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    names = list(dict.fromkeys(name for row in table.data for name in row))
    text = io.StringIO()
    rows: list[list[Any]] = [names, *([row.get(name) for name in names] for row in table.data)]
    csv.writer(text, lineterminator="\n").writerows([inert(value) for value in row] for row in rows)
    return text.getvalue()


def _json(table: Table) -> str:
    return json.dumps(table.data, indent=1, ensure_ascii=False) + "\n"


_WRITERS = {"rich": _plain, "latex": latex, "tabular": tabular, "markdown": markdown, "csv": _csv, "json": _json}
