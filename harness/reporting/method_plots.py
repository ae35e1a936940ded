"""Figures of one method each: accuracy by task, confusion, and its features."""

import logging
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cilbench.records import folders
from cilbench.records.record import Record
from cilbench.reporting.grouping import Arena, Series
from cilbench.reporting.styles import COLOURS, MARKERS, Page

log = logging.getLogger(__name__)

_MOST_CELLS = 1000
"""A side of a confusion matrix; with more classes, a cell holds several."""


def task_matrix(arena: Arena, series: Series, _: Path) -> list[Figure]:
    tasks = len(series.records[0].tasks)
    matrix = np.full((tasks, tasks), np.nan)
    for task in range(tasks):
        matrix[task, : task + 1] = np.mean([record.curve[task].by_task for record in series.records], axis=0)
    page = _heat_map(
        Page(arena, "On the classes of task", "After task", 2.2, series.label), matrix, tasks, "Accuracy (%)"
    )
    for row, column in np.argwhere(np.isfinite(matrix)).tolist() if tasks <= 11 else ():
        value = matrix[row, column]
        colour = "black" if value > 55 else "white"
        page.axes.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", color=colour, fontsize=7.5)
    return page.finished()


def confusion(arena: Arena, series: Series, out: Path) -> list[Figure]:
    """After the last task, over all seeds. Classes are in the order in which they were learnt."""
    protocol, last = series.setup.protocol, len(series.records[0].tasks) - 1
    cells = min(protocol.classes, _MOST_CELLS)
    counts = np.zeros((cells, cells))
    for record in series.records:
        if (stored := _arrays(record, out, folders.PREDICTIONS)) is None:
            return []
        predicted = stored.get(f"{record.setup.method.headline}_{last}", stored[f"head_{last}"])
        true, said = (labels.astype(int) * cells // protocol.classes for labels in (stored["labels"], predicted))
        np.add.at(counts, (true, said), 1)
    page = Page(arena, "Predicted class, in the order learnt", "True class", 2.2, series.label)
    shares = 100 * counts / counts.sum(1, keepdims=True)
    _heat_map(page, shares, protocol.classes, "Share of the true class (%)", gamma=0.5)
    for task in protocol.tasks[1:] if last <= 20 else ():
        for draw in (page.axes.axhline, page.axes.axvline):
            draw(task.old_classes + 0.5, color="white", linewidth=0.3)
    return page.finished()


def tsne(arena: Arena, series: Series, out: Path) -> list[Figure]:
    """Of the first seed's test features after the last task."""
    from sklearn.manifold import TSNE  # slow to import

    record = series.records[0]
    if (stored := _arrays(record, out, folders.FEATURES)) is None or len(stored["labels"]) < 4:
        return []
    features, labels = stored["features"].astype(np.float32), stored["labels"]
    perplexity = min(30, (len(labels) - 1) / 3)
    points = TSNE(perplexity=perplexity, init="random", random_state=0).fit_transform(features)
    page = Page(arena, "t-SNE of the test features", "", 2.4, f"{series.label}, seed {record.setup.seed}")
    page.left = page.right
    page.axes.set(xticks=[], yticks=[])
    page.axes.spines[:].set_visible(True)
    entries = []
    for label, colour, marker in zip(np.unique(labels), COLOURS, MARKERS, strict=False):
        task = next(task for task in record.setup.protocol.tasks if label < task.classes)
        x, y = points[labels == label].T
        dots = page.axes.scatter(x, y, s=7, color=colour, marker=marker, linewidths=0)
        entries.append((dots, f"{record.class_names[label]} (task {task.index + 1})"))
    return page.finished(entries)


def _heat_map(page: Page, values: np.ndarray, count: int, label: str, gamma: float = 1) -> Page:
    page.axes.grid(False)
    page.right, edge = 0.62, count + 0.5
    scale = PowerNorm(gamma, 0, 100)
    image = page.axes.imshow(values, cmap="cividis", norm=scale, extent=(0.5, edge, edge, 0.5), interpolation="nearest")
    page.figure.colorbar(image, page.axes.inset_axes((1.03, 0, 0.04, 1)), label=label)
    for axis in (page.axes.xaxis, page.axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return page


def _arrays(record: Record, out: Path, name: str) -> dict[str, np.ndarray] | None:
    path = record.setup.folder(out) / name
    try:
        with np.load(path) as stored:
            return dict(stored)
    except (OSError, ValueError, EOFError, BadZipFile):
        log.warning("left out %s: its %s is missing or damaged; `run --force` makes one", record.setup.label, name)
        return None
