"""Seconds per epoch in the first and the last task, at the sizes of the published protocols. Meant for a GPU.

python benchmarks/gpu_epochs.py [--device cpu --short] [other options of `run`, such as --compile off]
"""

import argparse
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from timing import header, row, timed, write_noise

from cilbench.records.journal import read_journal
from cilbench.records.record import run_folders

CASES = [
    # methods, protocol, classes, images per class, side, backbone
    ("create", "cifar100_b50_inc10", 100, 500, 32, "resnet18"),
    ("beef", "cifar100_b50_inc10", 100, 500, 32, "resnet32"),
    ("create", "custom_b20_inc20", 40, 47, 375, "resnet18"),
]


def epoch_seconds(folder: Path) -> list[float]:
    """For each task, the median epoch of its first stage, after the two that warm up and record."""
    tasks: list[list[dict]] = [[]]
    for line in read_journal(folder):
        tasks.append([]) if "accuracy" in line["metrics"] else tasks[-1].append(line)
    stages = [
        [line["time"] for line in lines if line["metrics"].keys() == lines[0]["metrics"].keys()] for lines in tasks[:-1]
    ]
    return [median(later - earlier for earlier, later in pairwise(times[1:])) for times in stages]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--short", action="store_true", help="on a few tiny images, only to see that it runs")
    arguments, rest = parser.parse_known_args()
    header("run", "first task s/epoch", "last task s/epoch", "whole command s")
    for method, protocol, classes, per_class, side, backbone in CASES:
        if arguments.short:
            per_class, side, backbone = 1, side // 5, "resnet8"
        with tempfile.TemporaryDirectory() as scratch:
            data = write_noise(Path(scratch, "noise.npz"), classes, per_class, side)
            options = ["--methods", method, "--protocol", protocol, "--data", data, "--backbone", backbone]
            options += ["--augment", "strong", "--epochs-scale", 0.03, *["--side", side] * arguments.short]
            run = timed("run", *options, "--compile", "graphs", *rest, out=Path(scratch), cache=Path(scratch))
            seconds = epoch_seconds(next(run_folders(Path(scratch))))
            row(f"{method}, {protocol}, {backbone}", f"{seconds[0]:.3f}", f"{seconds[-1]:.3f}", run.seconds)


if __name__ == "__main__":
    main()
