"""The published figures that we set out to reproduce, and a table of them beside the records.

python benchmarks/ledger.py [results/measured/published]
"""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from timing import row

from cilbench.protocols.datasets import DATASETS
from cilbench.protocols.published import Published, published_figures
from cilbench.protocols.schedule import DEFAULT_SEED
from cilbench.records.record import Record, finished_records
from cilbench.reporting.grouping import is_other_size
from cilbench.reporting.render import markdown_text

TOLERANCE = 2
"""Points of accuracy, for one seed."""
VIT = "timm:vit_base_patch16_224.augreg_in21k"


@dataclass(frozen=True)
class Goal:
    title: str
    protocol: str
    exemplars: str = "none"
    suits_a_cpu: bool = False

    @cached_property
    def figure(self) -> Published:
        key = self.title, self.protocol, self.exemplars
        (figure,) = (each for each in published_figures() if (each.title, each.protocol, each.exemplars) == key)
        return figure

    @property
    def is_on_cub(self) -> bool:
        return self.protocol.startswith("cub")

    @property
    def options(self) -> list[str]:
        figure = self.figure
        options = ["--methods", figure.method, "--protocol", self.protocol]
        if figure.is_on_vit:
            options += ["--backbone", VIT, "--preprocess", "pilot-uncropped"]
        elif not self.is_on_cub:  # CUB's conditions are its protocols' own
            options += ["--backbone", figure.backbone.lower().replace("-", ""), "--augment", figure.augmentation]
        if self.exemplars != "none":
            options += ["--epc" if "class" in self.exemplars else "--memory-total", self.exemplars.split()[0]]
        return options

    def is_tried_by(self, record: Record) -> bool:
        method, protocol = record.setup.method, record.setup.protocol
        own = method.name, method.entry, protocol.name, str(protocol.exemplars or "none").replace(",", "")
        return own == (self.figure.method, None, self.protocol, self.exemplars)

    def departures(self, record: Record) -> list[str]:
        """The options in which the record's command differs from this goal's, with `--data` for another size."""
        differing = _by_option(shlex.split(record.command)) ^ _by_option([*self.options, "--seeds", str(DEFAULT_SEED)])
        options = {words[0] for words in differing} - {"--data", "--precision", "--compile"}
        data = record.setup.data
        if is_other_size(data.train_images, data.test_images, DATASETS[record.setup.protocol.dataset]):
            options.add("--data")
        return sorted(options)


B0, B50 = "cifar100_b0_inc10", "cifar100_b50_inc10"
GOALS = [
    Goal("CREATE", B50, "20 per class"),
    Goal("FeCAM", B50),
    Goal("CREATE", B50, "3 per class"),
    Goal("CREATE", B50, "10 per class"),
    Goal("PASS", B50),
    Goal("BEEF", B50, "20 per class"),
    *(Goal(title, B0, suits_a_cpu=True) for title in ("SimpleCIL", "FeCAM", "RanPAC")),
    Goal("Replay", B0, "2000 in total", suits_a_cpu=True),
    Goal("DER", B50, "2000 in total", suits_a_cpu=True),
    *(
        Goal(title, protocol, "20 per class")
        for protocol in ("cub_b0_inc20", "cub_b100_inc20")
        for title in ("CREATE", "BEEF", "DSGD", "PsHD")
    ),
]


def _by_option(words: list[str]) -> set[tuple[str, ...]]:
    return {
        (word, *takewhile(lambda value: not value.startswith("--"), words[place + 1 :]))
        for place, word in enumerate(words)
        if word.startswith("--")
    }


def _pair(values: Sequence[float | None], form: str) -> str:
    return " / ".join("-" if value is None else format(value, form) for value in values)


def _measured(goal: Goal, records: list[Record]) -> list[str]:
    """Of the latest run under the goal's conditions or, failing that, under any."""
    tries = [record for record in records if goal.is_tried_by(record)]
    if not tries:
        return ["", "", "not run", "", ""]
    record = max(tries, key=lambda record: (not goal.departures(record), record.started))
    assert record.summary
    ours, theirs = [record.summary.last, record.summary.avg], [goal.figure.last, goal.figure.avg]
    environments = [*record.earlier_environments, record.environment]
    hardware = ", ".join([*dict.fromkeys(each["gpu"] or each["cpu"] for each in environments), record.setup.precision])
    data = markdown_text(record.setup.data.name or "downloaded")  # sizes cannot tell a lossy copy from the original
    if departures := goal.departures(record):
        return [_pair(ours, ".2f"), "", f"not comparable: other {', '.join(departures)}", hardware, data]
    gaps = [None if quoted is None else round(own - quoted, 2) for own, quoted in zip(ours, theirs, strict=True)]
    is_close = all(abs(gap) <= TOLERANCE for gap in gaps if gap is not None)
    return [_pair(ours, ".2f"), _pair(gaps, "+.2f"), "yes" if is_close else "**no**", hardware, data]


def print_ledger(out: Path) -> None:
    records = finished_records(out)
    row("row", "`cilbench run`", "published Last / Avg", "measured", "gap", "reproduced", "hardware", "data")
    row("---:", "---", "---:", "---:", "---:", "---", "---", "---")
    for number, goal in enumerate(GOALS, start=1):
        published = _pair([goal.figure.last, goal.figure.avg], ".2f")
        row(number, f"`{' '.join(goal.options)}`", published, *_measured(goal, records))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path("results/measured/published"))
    print_ledger(parser.parse_args().out)
