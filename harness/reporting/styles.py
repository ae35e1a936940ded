"""How figures look. Colours suit the colour-blind, and markers, dashes or hatching repeat what they say."""

import textwrap
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cilbench.reporting.grouping import Arena

STYLE: Any = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # like the Times of a paper, and far quicker to embed
    "font.size": 8.5,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "hatch.linewidth": 0.5,
    "text.parse_math": False,
    "text.hinting": "none",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 250,
}
OKABE_ITO = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
COLOURS = (*OKABE_ITO, "#882255", "#999933", "#332288", "#777777")  # and three of Paul Tol's
MARKERS = "osD^vPX<>*hp"
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (4, 1.2, 1, 1.2)), (0, (7, 1.5)), (0, (3, 1, 1, 1, 1, 1)))
_PLACES = (
    *("create", "beef", "dsgd", "pshd", "fecam", "pass", "der", "icarl", "nme-cr", "replay", "finetune"),
    *("lwf", "wa", "foster", "memo", "simplecil", "ranpac", "acil", "joint"),
    *("bic", "podnet", "lucir", "fetril", "ewc", "derpp", "er-ace", "tagfex", "ssre", "il2a"),
    *("l2p", "dualprompt", "coda-prompt", "aper", "ease", "slca", "inflora"),
)
_WIDTH, _LINE = 3.3, 0.14
"""In inches."""


def styles(methods: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A method has one colour and marker in every figure. Lines that would look alike differ in their dashes."""
    seen: Counter[int] = Counter()
    for name in methods:
        others = len(COLOURS) * len(MARKERS) - len(_PLACES)
        place = _PLACES.index(name) if name in _PLACES else len(_PLACES) + zlib.crc32(name.encode()) % others
        hollow = {"markerfacecolor": "white"} if seen[place] % 2 else {}
        colour, marker = COLOURS[place % len(COLOURS)], MARKERS[place % len(MARKERS)]
        yield {"color": colour, "marker": marker, "linestyle": _DASHES[seen[place] % len(_DASHES)], **hollow}
        seen[place] += 1


class Page:
    """A figure of a column's width, laid out by hand: Matplotlib's own layouts take most of the time of drawing."""

    def __init__(self, arena: Arena, x_label: str, y_label: str, height: float = 1.6, subtitle: str = "") -> None:
        """`height` is that of the axes."""
        departures = textwrap.wrap(f"*{', '.join(arena.departures)}", 58) if arena.departures else []
        self.title = [*textwrap.wrap(arena.title, 58), *departures, *textwrap.wrap(subtitle, 58)]
        self.height, self.left, self.right = height, 0.56, 0.1
        self.figure = Figure()
        self.axes: Axes = self.figure.add_axes((0, 0, 1, 1), xlabel=x_label, ylabel=y_label)
        self.axes.grid(axis="y")

    def finished(self, entries: Sequence[tuple[Any, str]] = (), columns: int = 2) -> list[Figure]:
        """The legend goes below the axes, where it hides nothing, in room that is added for it."""
        labels = [textwrap.fill(label, 52) for _, label in entries]
        columns = columns if max(map(len, labels), default=0) <= 24 else 1
        lines = -(-sum(1 + label.count("\n") for label in labels) // columns)
        below, above = 0.42 + _LINE * lines + 0.06 * bool(lines), 0.08 + 0.165 * len(self.title)
        total = below + self.height + above
        self.figure.set_size_inches(_WIDTH, total)
        self.axes.set_position(
            (self.left / _WIDTH, below / total, 1 - (self.left + self.right) / _WIDTH, self.height / total)
        )
        self.figure.suptitle("\n".join(self.title), y=1 - 0.04 / total, fontsize=8.5)
        if entries:
            spacing = {
                "labelspacing": 0.25,
                "borderaxespad": 0,
                "columnspacing": 1,
                "handlelength": 2.6,
                "handletextpad": 0.5,
            }
            self.figure.legend([handle for handle, _ in entries], labels, loc="lower center", ncols=columns, **spacing)
        return [self.figure]
