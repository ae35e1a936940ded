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
from cilbench.reporting.cells import MISSING, TIMES, Format

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after a line break they would be its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "\n": " "}
    | {"±": r"$\pm$", TIMES: r"$\times$", "†": r"$^\dagger$", "Δ": r"$\Delta$", "λ": r"$\lambda$"}
)
_LATEX_FILE = r"""%% Compiles as it is. A paper that loads booktabs can also \input it.
\expandafter\ifx\csname @nodocument\endcsname\relax \let\cilbenchend\relax \else
  \documentclass{article} \usepackage{booktabs} \usepackage[paperwidth=%dmm, margin=10mm]{geometry}
  \pagestyle{empty} \renewcommand{\floatpagefraction}{0.99} \def\cilbenchend{\end{document}} \begin{document} \null
\fi
%s\cilbenchend
"""


def print_table(table: Table, format: Format) -> None:
    if format != "rich":
        print(_WRITERS[format](table), end="")
        return
    console, grid = Console(highlight=False), _rich(table)
    # Wider than the terminal rather than with digits cut off.
    width = console.measure(grid, options=console.options.update(width=10_000)).maximum
    Console(width=max(width, console.width)).print(grid)
    console.print(Text(table.caption, style="dim"), soft_wrap=True)


def save_table(table: Table, stem: Path) -> Path:
    """Writes the LaTeX file, whose path it returns, and Markdown, CSV and JSON beside it."""
    widest = [max(len(text) for text in column) for column in zip(table.headers, *_texts(table), strict=True)]
    paper_mm = max(210, 20 + sum(5 + 2 * width for width in widest) + sum(len(title) for title, _ in table.groups))
    files = {
        "tex": _LATEX_FILE % (paper_mm, latex(table)),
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


def latex(table: Table) -> str:
    def escape(text: str) -> str:
        minus_signs = re.sub(r"(^|[ }])-(?=\d+\.\d)", r"\1$-$", text.translate(_LATEX))
        return re.sub(r"-(?=-)", "-{}", minus_signs).replace(MISSING, "--")

    def line(texts: list[str]) -> str:
        return " & ".join(texts) + r" \\"

    columns = len(table.headers)
    lines = [rf"\begin{{tabular}}{{{'l' * table.text_columns}{'r' * (columns - table.text_columns)}}}", r"\toprule"]
    if table.groups:
        done = columns - sum(span for _, span in table.groups)
        titles, rules = [""] * done, ""
        for title, span in table.groups:
            titles.append(rf"\multicolumn{{{span}}}{{c}}{{{escape(title)}}}")
            rules += rf"\cmidrule(lr){{{done + 1}-{done + span}}}"
            done += span
        lines += [line(titles), rules]
    lines += [line([escape(header) for header in table.headers]), r"\midrule"]
    for number, row in enumerate(table.rows):
        lines += [r"\midrule"] * (number > 0 and number == table.rule_before)
        lines.append(line([_marked(cell, escape, r"\textbf{%s}", r"\underline{%s}") for cell in row]))
    top = [
        r"\begin{table}[t]",
        r"\centering",
        r"\setlength{\belowcaptionskip}{6pt}",
        rf"\caption{{{escape(table.caption)}}}",
    ]
    return "\n".join([*top, *lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return html.escape(re.sub(r"[\\`*_\[\]|$~#]", r"\\\g<0>", text).replace("\n", " "), quote=False)

    rows = [[_marked(cell, escape, "**%s**", "<u>%s</u>") for cell in row] for row in table.rows]
    headers = [escape(header) for header in table.flat_headers()]
    align = ["left"] * table.text_columns + ["right"] * (len(headers) - table.text_columns)
    return f"{tabulate(rows, headers, 'pipe', disable_numparse=True, colalign=align)}\n\n{escape(table.caption)}\n"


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
    return f'<div class="wide">{grid}</div><p>{html.escape(table.caption)}</p>'


def _marked(cell: Cell, escape: Callable[[str], str], best: str, second: str) -> str:
    return {0: best, 1: second, None: "%s"}[cell.rank] % escape(cell.text)


def _texts(table: Table) -> list[list[str]]:
    return [[cell.text for cell in row] for row in table.rows]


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


_WRITERS = {"latex": latex, "markdown": markdown, "csv": _csv, "json": _json}
