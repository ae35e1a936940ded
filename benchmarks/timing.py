"""What the benchmarks share: timing the command line in a process of its own, and data of any size."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cilbench.records.record import Record, finished_records


@dataclass(frozen=True)
class Timed:
    seconds: float
    peak_mb: float
    records: list[Record]


def timed(*arguments: object, out: Path | None = None, cache: Path | None = None) -> Timed:
    """From process start to exit. A command that takes `--out` gets a fresh folder unless one is given."""
    with tempfile.TemporaryDirectory() as scratch:
        out = out or Path(scratch)
        words = [sys.executable, "-m", "cilbench", *map(str, arguments)]
        words += [] if arguments[0] in ("--help", "data") else ["--out", str(out)]
        environment = {"MLFLOW_TRACKING_URI": "none", **os.environ} | ({"CILBENCH_CACHE": str(cache)} if cache else {})
        with tempfile.TemporaryFile("w+") as messages:
            start = time.perf_counter()
            process = subprocess.Popen(words, env=environment, stdout=subprocess.DEVNULL, stderr=messages)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            if status:
                messages.seek(0)
                sys.exit(messages.read())
        return Timed(seconds, usage.ru_maxrss / 1024, finished_records(out))


def median_run(runs: Iterable[Timed]) -> Timed:
    ordered = sorted(runs, key=lambda run: run.seconds)
    return ordered[len(ordered) // 2]


def cold_and_warm(*arguments: object) -> tuple[Timed, Timed]:
    """The median of three runs with an empty cache, and of three with a filled one."""
    pairs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append([timed(*arguments, cache=Path(cache)) for _ in range(2)])
    cold, warm = map(median_run, zip(*pairs, strict=True))
    return cold, warm


def write_noise(path: Path, classes: int, per_class: int, side: int, test_per_class: int | None = None) -> Path:
    """Time does not depend on what the images show."""
    rng, arrays = np.random.default_rng(0), {}
    for split, count in (("train", per_class), ("test", test_per_class or max(1, per_class // 5))):
        arrays[f"x_{split}"] = rng.integers(256, size=(classes * count, side, side, 3), dtype=np.uint8)
        arrays[f"y_{split}"] = np.repeat(np.arange(classes), count)
    np.savez(path, **arrays)
    return path


def header(*titles: str) -> None:
    row(*titles)
    row("---", *["---:"] * (len(titles) - 1))


def row(*values: object) -> None:
    print(
        "|",
        " | ".join(f"{value:,.2f}" if isinstance(value, float) else str(value) for value in values),
        "|",
        flush=True,
    )
