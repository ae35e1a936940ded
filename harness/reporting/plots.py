"""Figures at a paper's column width. Colours suit the colour-blind, and markers or hatching repeat what they say."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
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
from cilbench.records.record import Record
from cilbench.reporting.columns import COLUMNS
from cilbench.reporting.grouping import Arena, Series, arenas, grouped

_WIDTH = 3.3
_STYLE: Any = {
    "font.size": 7.5,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "hatch.linewidth": 0.5,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 250,
}
_OKABE_ITO = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def figures(
    records: Sequence[Record], kinds: Sequence[str] = (), count: Count = "total"
) -> Iterator[tuple[str, Figure]]:
    """Each figure with a name for its file. Without `kinds`, all that the records have something to show for."""
    drawers: dict[str, Callable[[Arena], list[Figure]]] = {
        "curve": _curve,
        "epc": _against_epc,
        "mb": lambda arena: _against_mb(arena, count),
        "stability": _stability,
        "matrix": _matrices,
    }
    for kind in kinds:
        if kind not in drawers:
            raise unknown("kind of figure", kind, drawers)
    for name, namesakes in grouped(arenas(records), lambda arena: arena.schedule.name).items():
        for number, arena in enumerate(namesakes, start=1):
            for kind in kinds or drawers:
                if not kinds and kind == "epc" and len({_epc(series) for series in arena.series} - {None}) < 2:
                    continue
                with matplotlib.rc_context(_STYLE):
                    drawn = drawers[kind](arena)
                for part, figure in enumerate(drawn, start=1):
                    stem = name + f"-{number}" * (len(namesakes) > 1)
                    yield f"{stem}-{kind}" + f"-{part}" * (len(drawn) > 1), figure


def write_figure(figure: Figure, target: Any, format: str) -> None:
    with matplotlib.rc_context(_STYLE):
        figure.savefig(target, format=format, metadata={"CreationDate": None} if format == "pdf" else None)


def save_figures(named: Iterator[tuple[str, Figure]], folder: Path) -> list[Path]:
    paths = []
    for name, figure in named:
        for format in ("pdf", "png"):
            paths.append(folder / f"{name}.{format}")
            with replacing(paths[-1]) as file:
                write_figure(figure, file, format)
    if not paths:
        raise UsageError("these runs have nothing to show in such a figure")
    return paths


def _axes(arena: Arena, x_label: str, y_label: str, height: float = 2.2) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    departures = textwrap.wrap(f"*{', '.join(arena.departures)}", 58) if arena.departures else []
    figure.suptitle("\n".join([arena.title, *departures]), fontsize=7.5)
    axes.grid(axis="y")
    return figure, axes


def _styles() -> Iterator[dict[str, Any]]:
    return ({"color": colour, "marker": marker} for colour, marker in zip(cycle(_OKABE_ITO), cycle("osD^vPX<>*h")))


def _legend(figure: Figure, entries: Sequence[tuple[Any, str]], columns: int = 2) -> list[Figure]:
    """Below the axes, where it hides nothing, in room that is added for it."""
    labels = [textwrap.fill(label, 52) for _, label in entries]
    columns = columns if max(map(len, labels)) <= 24 else 1
    figure.legend([handle for handle, _ in entries], labels, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.145 * sum(1 + label.count("\n") for label in labels) / columns)
    return [figure]


def _line(axes: Axes, x: Sequence[float], runs: Sequence[Sequence[float | None]], style: dict[str, Any]) -> Any:
    """The mean at each x over its runs, in a band of one standard deviation."""
    values = [np.array(own, dtype=float) for own in runs]
    mean, spread = np.array([(own.mean(), own.std(ddof=1) if len(own) > 1 else 0) for own in values]).T
    axes.fill_between(x, mean - spread, mean + spread, color=style["color"], alpha=0.15, linewidth=0)
    return axes.plot(x, mean, markevery=max(1, len(x) // 12), **style)[0]


def _avg(series: Series) -> list[float | None]:
    return [COLUMNS["avg"].value(record) for record in series.records]


def _curve(arena: Arena) -> list[Figure]:
    figure, axes = _axes(arena, "Classes seen", "Accuracy (%)")
    classes = [task.classes for task in arena.series[0].records[0].tasks]
    entries = []
    for series, style in zip(arena.series, _styles(), strict=False):
        runs = [[record.curve[task].top1 for record in series.records] for task in range(len(classes))]
        average = COLUMNS["avg"].over(series.records).mean
        entries.append((_line(axes, classes, runs, style), f"{series.label}: Avg {average:.1f}"))
    axes.set_xticks(classes) if len(classes) <= 11 else axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _legend(figure, entries)


def _epc(series: Series) -> float | None:
    protocol = series.setup.protocol
    return protocol.exemplars.quota(protocol.classes) if protocol.exemplars else None


def _against(
    figure: Figure, axes: Axes, lines: dict[str, list[Series]], x: Callable[[Series], float | None]
) -> list[Figure]:
    """Avg against x. A method with no x is a level line to compare with."""
    entries = []
    for (label, members), style in zip(lines.items(), _styles(), strict=False):
        points = sorted(((at, series) for series in members if (at := x(series)) is not None), key=lambda pair: pair[0])
        if points:
            entries.append(
                (_line(axes, [at for at, _ in points], [_avg(series) for _, series in points], style), label)
            )
        else:
            level = COLUMNS["avg"].over(members[0].records).mean or 0
            dashes = (0, (2 + 2 * (len(entries) % 3), 1.5))
            entries.append((axes.axhline(level, color=style["color"], linestyle=dashes), label))
    return _legend(figure, entries)


def _against_epc(arena: Arena) -> list[Figure]:
    figure, axes = _axes(arena, "Exemplars per class", "Avg accuracy (%)")

    def label(series: Series) -> str:
        """A total that ends at 20 per class held more than 20 before, so it has a line of its own."""
        rule = series.setup.protocol.exemplars
        return series.label_without_memory + (", fixed total" if rule and rule.per == "total" else "")

    axes.set_xticks(sorted({epc for series in arena.series if (epc := _epc(series))}))
    return _against(figure, axes, grouped(arena.series, label), _epc)


def _against_mb(arena: Arena, count: Count) -> list[Figure]:
    figure, axes = _axes(arena, f"MB of {COUNTS[count]}", "Avg accuracy (%)")
    lines = grouped(arena.series, lambda series: series.label_without_memory)
    return _against(figure, axes, lines, lambda series: series.records[0].footprint.counted(count) / MB)


def _stability(arena: Arena) -> list[Figure]:
    if len(arena.series[0].records[0].tasks) == 1:
        return []
    figure, axes = _axes(arena, "Accuracy after the last task (%)", "", height=0.9 + 0.36 * len(arena.series))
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
            color=_OKABE_ITO[offset],
            edgecolor="white",
            linewidth=0.4,
            hatch=hatch,
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=6, padding=2)
        entries.append((bars, label))
    axes.set_yticks(range(len(arena.series)), [textwrap.fill(series.label, 16) for series in arena.series])
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    axes.grid(False)
    return _legend(figure, entries, columns=3)


def _matrices(arena: Arena) -> list[Figure]:
    drawn = []
    for series in arena.series:
        tasks = len(series.records[0].tasks)
        matrix = np.full((tasks, tasks), np.nan)
        for task in range(tasks):
            matrix[task, : task + 1] = np.mean([record.curve[task].by_task for record in series.records], axis=0)
        figure, axes = _axes(arena, "On the classes of task", "After task", height=2.9)
        axes.set_title(textwrap.fill(series.label, 40))
        axes.grid(False)
        image = axes.imshow(matrix, cmap="cividis", vmin=0, vmax=100, extent=(0.5, tasks + 0.5, tasks + 0.5, 0.5))
        figure.colorbar(image, label="Accuracy (%)")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        for row, column in np.argwhere(np.isfinite(matrix)) if tasks <= 11 else ():
            value = matrix[row, column]
            colour = "black" if value > 55 else "white"
            axes.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", color=colour, fontsize=6.5)
        drawn.append(figure)
    return drawn
