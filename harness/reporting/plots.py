"""Figures that compare methods, at a paper's column width."""

import logging
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cilbench.files import replacing
from cilbench.protocols.errors import UsageError, unknown
from cilbench.protocols.memory import COUNTS, MB, Count
from cilbench.protocols.published import Published
from cilbench.records.record import Record
from cilbench.reporting import method_plots
from cilbench.reporting.columns import COLUMNS
from cilbench.reporting.grouping import Arena, Series, arenas, grouped
from cilbench.reporting.styles import OKABE_ITO, STYLE, Page, styles

log = logging.getLogger(__name__)

KINDS = {
    "curve": "Accuracy after each task.",
    "epc": "Avg accuracy against exemplars per class.",
    "mb": "Avg accuracy against memory.",
    "stability": "Accuracy after the last task on the old classes, the new ones and all.",
    "matrix": "Accuracy on each task's classes after each task.",
    "confusion": "Confusion between classes after the last task.",
    "tsne": "t-SNE of the test features of the first and last classes.",
}
"""Each with its caption."""
_OF_ONE_METHOD = {"matrix": method_plots.task_matrix, "confusion": method_plots.confusion, "tsne": method_plots.tsne}
_MOST_MATRICES_UNASKED = 12


def figures(
    records: Sequence[Record],
    kinds: Sequence[str] = (),
    count: Count = "total",
    out: Path = Path("results"),
    quoted: Sequence[Published] = (),
) -> Iterator[tuple[str, Figure]]:
    """Each figure with a name for its file. `out` holds the runs' folders, for `confusion` and `tsne`."""
    comparing: dict[str, Callable[[Arena], list[Figure]]] = {
        "curve": lambda arena: _curve(arena, quoted),
        "epc": _against_epc,
        "mb": lambda arena: _against_mb(arena, count),
        "stability": _stability,
    }
    for kind in kinds:
        if kind not in KINDS:
            raise unknown("kind of figure", kind, KINDS)
    found = arenas(records)
    for name, namesakes in grouped(found, lambda arena: arena.schedule.name).items():
        for number, arena in enumerate(namesakes, start=1):
            for kind in kinds or usual_kinds(arena, found):
                with matplotlib.rc_context(STYLE):
                    if kind in comparing:
                        drawn = comparing[kind](arena)
                    else:
                        drawn = [each for series in arena.series for each in _OF_ONE_METHOD[kind](arena, series, out)]
                for part, figure in enumerate(drawn, start=1):
                    stem = name + f"-{number}" * (len(namesakes) > 1)
                    yield f"{stem}-{kind}" + f"-{part}" * (len(drawn) > 1), figure


def usual_kinds(arena: Arena, among: Sequence[Arena]) -> list[str]:
    """Those that it has something to show for, and that are quick to draw."""
    varies_epc = len({_epc(series) for series in arena.series} - {None}) > 1
    has_few = sum(len(each.series) for each in among) <= _MOST_MATRICES_UNASKED
    return ["curve", *["epc"] * varies_epc, "mb", "stability", *["matrix"] * has_few]


def write_figure(figure: Figure, target: Any, format: str) -> None:
    with matplotlib.rc_context(STYLE):
        figure.savefig(target, format=format, metadata={"CreationDate": None} if format == "pdf" else None)


def save_figures(named: Iterable[tuple[str, Figure]], folder: Path) -> list[Path]:
    paths = []
    for name, figure in named:
        for format in ("pdf", "png"):
            paths.append(folder / f"{name}.{format}")
            with replacing(paths[-1]) as file:
                write_figure(figure, file, format)
    if not paths:
        raise UsageError("these runs have nothing to show in such a figure")
    return paths


def _line(axes: Axes, x: Sequence[float], runs: Sequence[Sequence[float | None]], style: dict[str, Any]) -> Any:
    """The mean at each x over its runs, in a band of one standard deviation."""
    values = [np.array(own, dtype=float) for own in runs]
    mean, spread = np.array([(own.mean(), own.std(ddof=1) if len(own) > 1 else 0) for own in values]).T
    axes.fill_between(x, mean - spread, mean + spread, color=style["color"], alpha=0.15, linewidth=0)
    return axes.plot(x, mean, markevery=max(1, len(x) // 12), **style)[0]


def _avg(series: Series) -> list[float | None]:
    return [COLUMNS["avg"].value(record) for record in series.records]


def _curve(arena: Arena, quoted: Sequence[Published]) -> list[Figure]:
    page = Page(arena, "Classes seen", "Accuracy (%)")
    axes, classes = page.axes, [task.classes for task in arena.series[0].records[0].tasks]
    entries = []
    for series, style in zip(arena.series, styles([each.setup.method.name for each in arena.series]), strict=True):
        runs = [[record.curve[task].top1 for record in series.records] for task in range(len(classes))]
        average = COLUMNS["avg"].over(series.records).mean
        entries.append((_line(axes, classes, runs, style), f"{series.label}: Avg {average:.1f}"))
    # Papers give no curve that could be quoted, only its end.
    ends = [each for each in quoted if each.protocol == arena.schedule.name and each.last is not None]
    ends = [each for each in ends if each.is_users or not arena.departures]
    for figure, style in zip(ends, styles([each.method for each in ends]), strict=True):
        style.update(linestyle="", markerfacecolor="none")
        (point,) = axes.plot(classes[-1], figure.last or 0, **style)
        entries.append((point, f"{figure.title}: quoted Last"))
    axes.set_xticks(classes) if len(classes) <= 11 else axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return page.finished(entries)


def _epc(series: Series) -> float | None:
    protocol = series.setup.protocol
    return protocol.exemplars.quota(protocol.classes) if protocol.exemplars else None


def _against(page: Page, lines: dict[str, list[Series]], x: Callable[[Series], float | None]) -> list[Figure]:
    """Avg against x. A method with no x is a level line to compare with."""
    axes, entries, methods = page.axes, [], [members[0].setup.method.name for members in lines.values()]
    for (label, members), style in zip(lines.items(), styles(methods), strict=True):
        points = sorted(((at, series) for series in members if (at := x(series)) is not None), key=lambda pair: pair[0])
        if points:
            entries.append(
                (_line(axes, [at for at, _ in points], [_avg(series) for _, series in points], style), label)
            )
        else:
            level = COLUMNS["avg"].over(members[0].records).mean or 0
            dashes = (0, (2 + 2 * (len(entries) % 3), 1.5))
            entries.append((axes.axhline(level, color=style["color"], marker=style["marker"], linestyle=dashes), label))
    return page.finished(entries)


def _against_epc(arena: Arena) -> list[Figure]:
    page = Page(arena, "Exemplars per class", "Avg accuracy (%)")

    def label(series: Series) -> str:
        """A total that ends at 20 per class held more than 20 before, so it has a line of its own."""
        rule = series.setup.protocol.exemplars
        return series.label_without_memory + (", fixed total" if rule and rule.per == "total" else "")

    page.axes.set_xticks(sorted({epc for series in arena.series if (epc := _epc(series))}))
    return _against(page, grouped(arena.series, label), _epc)


def _against_mb(arena: Arena, count: Count) -> list[Figure]:
    page = Page(arena, f"MB of {COUNTS[count]}", "Avg accuracy (%)")
    lines = grouped(arena.series, lambda series: series.label_without_memory)
    return _against(page, lines, lambda series: series.records[0].footprint.counted(count) / MB)


def _stability(arena: Arena) -> list[Figure]:
    if len(arena.series[0].records[0].tasks) == 1:
        return []
    page = Page(arena, "Accuracy after the last task (%)", "", height=0.1 + 0.36 * len(arena.series))
    axes, labels = page.axes, [textwrap.fill(series.label, 16) for series in arena.series]
    page.left = 0.15 + 0.075 * max(len(line) for label in labels for line in label.splitlines() or [""])
    parts = {"old": ("Old classes", ""), "new": ("New classes", "/////"), "last": ("Total", ".....")}
    entries = []
    for offset, (name, (label, hatch)) in enumerate(parts.items()):
        spreads = [COLUMNS[name].over(series.records) for series in arena.series]
        bars = axes.barh(
            np.arange(len(spreads)) + 0.27 * (offset - 1),
            [spread.mean or 0 for spread in spreads],
            height=0.27,
            xerr=[spread.std or 0 for spread in spreads] if any(spread.std for spread in spreads) else None,
            error_kw={"linewidth": 0.7},
            color=OKABE_ITO[offset],
            edgecolor="white",
            linewidth=0.4,
            hatch=hatch,
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
        entries.append((bars, label))
    axes.set_yticks(range(len(labels)), labels)
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    axes.grid(False)
    return page.finished(entries, columns=3)
