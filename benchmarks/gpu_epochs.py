"""Seconds per epoch in the first and the last task, at the sizes of the published protocols. Meant for a GPU.

python benchmarks/gpu_epochs.py [--compile graphs] [other options of `run`]
"""

import sys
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
    """For each task, the median epoch of its first stage. The stage's first epoch, which warms up, is left out."""
    tasks: list[list[dict]] = [[]]
    for line in read_journal(folder):
        tasks.append([]) if "accuracy" in line["metrics"] else tasks[-1].append(line)
    stages = [
        [line["time"] for line in lines if line["metrics"].keys() == lines[0]["metrics"].keys()] for lines in tasks[:-1]
    ]
    return [median(later - earlier for earlier, later in pairwise(times)) for times in stages]


def main() -> None:
    header("run", "first task s/epoch", "last task s/epoch", "whole command s")
    for method, protocol, classes, per_class, side, backbone in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            data, out = write_noise(Path(scratch, "noise.npz"), classes, per_class, side), Path(scratch, "out")
            options = ["--data", data, "--backbone", backbone, "--augment", "strong", "--epochs-scale", 0.02]
            run = timed(
                "run",
                "--methods",
                method,
                "--protocol",
                protocol,
                *options,
                *sys.argv[1:],
                out=out,
                cache=Path(scratch),
            )
            seconds = epoch_seconds(next(run_folders(out)))
        row(f"{method}, {protocol}, {backbone}", seconds[0], seconds[-1], run.seconds)


if __name__ == "__main__":
    main()
