"""A table as LaTeX that fits a two-column paper as it is, with booktabs alone."""

import re
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from cilbench.records.table import Cell, Table
from cilbench.reporting.cells import MISSING
from cilbench.reporting.latex_text import ems, escape, flowing

COLUMN_POINTS, TEXT_POINTS = 237, 497
"""Those of the 10 pt styles of CVPR, ICCV and WACV."""
_WIDEST_TEXT_EMS = 20
"""A column of text that is wider is wrapped."""
_LINES_ON_A_PAGE, _LINES_OF_A_HEAD = 44, 4
"""Beside a caption and a footnote."""

_FILE = r"""%% Compiles as it is. A paper that loads booktabs can also \input it.
\expandafter\ifx\csname @nodocument\endcsname\relax \let\cilbenchend\relax \else
  \documentclass{article} \usepackage{booktabs} \usepackage[textwidth=%dpt]{geometry}
  \pagestyle{empty} \renewcommand{\floatpagefraction}{0.99} \def\cilbenchend{\end{document}} \begin{document} \null
\fi
%s\cilbenchend
"""


class _Size(NamedTuple):
    command: str
    points_per_em: float
    gap: float
    """Half of the space between two columns."""


_SIZES = (_Size(r"\small", 9.25, 5), _Size(r"\small", 9.25, 3.5), _Size(r"\footnotesize", 8.5, 2.5))


def latex_file(table: Table) -> str:
    return _FILE % (TEXT_POINTS, latex(table))


def latex(table: Table) -> str:
    """One column if it can be, else `table*`. What is too wide even for that is cut into parts, one below another."""
    table = _compact(table)
    fits = [(room, size) for room in (COLUMN_POINTS, TEXT_POINTS) for size in _SIZES if _width(table, size) <= room]
    room, size = fits[0] if fits else (TEXT_POINTS, _SIZES[-1])
    name = "table" if room == COLUMN_POINTS else "table*"
    note = rf"\par\smallskip{{\footnotesize\raggedright {flowing(table.footnote)}\par}}"
    lines = [f"% {' '.join(table.details.split())}"] if table.details else []
    for number, parts in enumerate(_pages(_parts(table, size))):
        caption = rf"\caption{{{flowing(table.caption)}}}" + "\n" + rf"\label{{{label_text(table.label)}}}"
        lines += [
            rf"\begin{{{name}}}[tp]",
            r"\centering",
            r"\setlength{\belowcaptionskip}{6pt}\setlength{\emergencystretch}{6em}",
            r"\addtocounter{table}{-1}\caption{Continued.}" if number else caption,
            rf"{size.command}\setlength{{\tabcolsep}}{{{size.gap:g}pt}}",
            "\n\\par\\medskip\n".join(map(_tabular, parts)),
            *([note] if table.footnote else []),
            rf"\end{{{name}}}",
        ]
    return "\n".join(lines) + "\n"


def tabular(table: Table) -> str:
    return _tabular(_compact(table)) + "\n"


def label_text(label: str) -> str:
    return re.sub(r"[^A-Za-z0-9:._+-]", "-", label or "tab:results")


def _compact(table: Table) -> Table:
    def tight(cell: Cell) -> Cell:
        return cell._replace(text=cell.text.replace(" ± ", "±"))

    rows = [[*row[: table.text_columns], *map(tight, row[table.text_columns :])] for row in table.rows]
    return replace(table, rows=rows)


def _column_ems(table: Table, column: int) -> float:
    cells = [row[column] for row in table.rows]
    return max([ems(table.headers[column]), *(ems(cell.text, bold=cell.rank == 0) for cell in cells)])


def _width(table: Table, size: _Size) -> float:
    widths = [size.points_per_em * _column_ems(table, column) + 2 * size.gap for column in range(len(table.headers))]
    for column in range(table.text_columns):
        widths[column] = min(widths[column], size.points_per_em * _WIDEST_TEXT_EMS + 2 * size.gap)
    total, start = sum(widths), len(widths) - sum(span for _, span in table.groups)
    for title, span in table.groups:
        needed = size.points_per_em * min(ems(title), _WIDEST_TEXT_EMS) + 2 * size.gap
        total, start = total + max(0, needed - sum(widths[start : start + span])), start + span
    return total - size.gap * 2  # the outer gaps are left out


def _parts(table: Table, size: _Size) -> list[Table]:
    """Each has the columns of text, and as many whole groups of the others as fit."""
    start = len(table.headers) - sum(span for _, span in table.groups)
    texts = list(range(table.text_columns))
    blocks = [[column] for column in range(table.text_columns, start)]
    for _, span in table.groups:
        group, start = list(range(start, start + span)), start + span
        is_whole = _width(_only(table, texts + group), size) <= TEXT_POINTS
        blocks += [group] if is_whole else [[column] for column in group]
    parts = [texts]
    for block in blocks:
        if parts[-1] != texts and _width(_only(table, parts[-1] + block), size) > TEXT_POINTS:
            parts.append(texts)
        parts[-1] = parts[-1] + block
    first, *later = (_only(table, columns) for columns in parts)
    return [first, *map(_without_last_empty_rows, later)]


def _without_last_empty_rows(part: Table) -> Table:
    rows = list(part.rows)
    while len(rows) > 1 and all(cell.text == MISSING for cell in rows[-1][part.text_columns :]):
        rows.pop()
    return replace(part, rows=rows)


def _pages(parts: list[Table]) -> list[list[Table]]:
    """A float cannot break, so what is taller than a page goes on in another."""
    pages: list[list[Table]] = []
    used = _LINES_ON_A_PAGE
    for part in parts:
        heights = [1 + int(1.2 * max(ems(cell.text) for cell in row) // _WIDEST_TEXT_EMS) for row in part.rows]
        start = 0
        while start == 0 or start < len(heights):
            if used + _LINES_OF_A_HEAD + sum(heights[start:]) > _LINES_ON_A_PAGE:
                pages.append([])
                used = 0
            totals = accumulate(heights[start:], initial=used + _LINES_OF_A_HEAD)
            end = start + max(1, sum(total <= _LINES_ON_A_PAGE for total in totals) - 1)
            rule = part.rule_before and part.rule_before - start
            pages[-1].append(replace(part, rows=part.rows[start:end], rule_before=rule))
            used, start = used + _LINES_OF_A_HEAD + sum(heights[start:end]), end
    return pages


def _only(table: Table, columns: list[int]) -> Table:
    groups, start = [], len(table.headers) - sum(span for _, span in table.groups)
    for title, span in table.groups:
        if kept := sum(start <= column < start + span for column in columns):
            groups.append((title, kept))
        start += span
    rows = [[row[column] for column in columns] for row in table.rows]
    return replace(table, headers=[table.headers[column] for column in columns], rows=rows, groups=groups)


def _tabular(table: Table) -> str:
    def line(texts: list[str]) -> str:
        return " & ".join(texts) + r" \\"

    def shown(cell: Cell) -> str:
        return {0: r"\textbf{%s}", 1: r"\underline{%s}", None: "%s"}[cell.rank] % _wrapped(cell.text, "raggedright")

    columns = len(table.headers)
    alignment = "l" * table.text_columns + "r" * (columns - table.text_columns)
    lines = [rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", r"\toprule"]
    if table.groups:
        done = columns - sum(span for _, span in table.groups)
        titles, rules = [""] * done, ""
        for title, span in table.groups:
            is_last = done + span == columns
            titles.append(rf"\multicolumn{{{span}}}{{{'c@{}' if is_last else 'c'}}}{{{_wrapped(title, 'centering')}}}")
            rules += rf"\cmidrule({'l' if is_last else 'lr'}){{{done + 1}-{done + span}}}"
            done += span
        lines += [line(titles), rules]
    lines += [line([escape(header) for header in table.headers]), r"\midrule"]
    for number, row in enumerate(table.rows):
        lines += [r"\midrule"] * (number > 0 and number == table.rule_before)
        lines.append(line([shown(cell) for cell in row]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _wrapped(text: str, alignment: str) -> str:
    if ems(text) <= _WIDEST_TEXT_EMS:
        return escape(text)
    return rf"\parbox[t]{{{_WIDEST_TEXT_EMS}em}}{{\{alignment} {flowing(text)}\strut}}"
