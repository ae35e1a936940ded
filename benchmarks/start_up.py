"""Commands that should answer at once, and the way to a run's first step.

python benchmarks/start_up.py [CIFAR-100's path]
"""

import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median

from timing import header, row, timed, write_noise

from cilbench.records.record import Record

SHORT = ("--epochs-scale", 0.01)


def median_seconds(command: str, out: Path | None = None) -> float:
    return median(timed(*command.split(), out=out).seconds for _ in range(3))


def seconds_to_first_step(data: Path, cache: Path) -> float:
    """Until the run's first-task lock is taken, which the first step follows at once. MLflow is on, as by default."""
    with tempfile.TemporaryDirectory() as out:
        words = [sys.executable, "-m", "cilbench", "run", "--methods", "create", "--protocol", "cifar100_b50_inc10"]
        environment = os.environ | {"CILBENCH_CACHE": str(cache)}
        start = time.perf_counter()
        process = subprocess.Popen([*words, "--data", data, "--out", out], env=environment, stderr=subprocess.DEVNULL)
        while not any(Path(out).glob("first-tasks/*.lock")):
            assert process.poll() is None, "the run ended early"
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        process.kill()
        process.wait()
    return seconds


def copy_over_seeds(record: Record, out: Path, count: int, methods: int = 20) -> None:
    for number in range(count):
        name = f"m{number % methods}"
        method = record.setup.method.model_copy(update={"name": name, "title": name.upper()})
        setup = record.setup.model_copy(update={"seed": number // methods, "method": method})
        setup.folder(out).mkdir(parents=True, exist_ok=True)
        (setup.folder(out) / "record.json").write_text(record.model_copy(update={"setup": setup}).model_dump_json())


def main() -> None:
    header("command", "seconds")
    row("--help", median_seconds("--help"))
    memory = "memory --methods create,beef,dsgd,pshd,fecam,pass --protocol cifar100_b50_inc10"
    row("memory, six methods on CIFAR-100", median_seconds(memory))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (record,) = timed("run", "--methods", "create", "--protocol", "digits_b0_inc1", *SHORT).records
        for count in (1000, 10_000):
            copy_over_seeds(record, scratch / "records", count)
            for command in ("table", "runs"):
                row(f"{command}, {count:,} records of ten tasks", median_seconds(command, out=scratch / "records"))
        schedules = [f"digits_b{base}_inc{step}" for base, step in product((0, 3, 4, 5, 6), (1, 2))]
        for record in timed("run", "--methods", "replay", "--protocol", ",".join(schedules), *SHORT).records:
            copy_over_seeds(record, scratch / "grid", 57, methods=19)
        for command in ("plot", "report"):
            row(f"{command}, 19 methods x 10 protocols x 3 seeds", median_seconds(command, out=scratch / "grid"))
        data = Path(sys.argv[1]) if len(sys.argv) > 1 else write_noise(scratch / "noise.npz", 100, 500, 32)
        for state in ("cold", "warm"):
            seconds = median(seconds_to_first_step(data, scratch / f"cache{turn}") for turn in range(3))
            row(f"run on CIFAR-100, up to its first step, {state} cache", seconds)


if __name__ == "__main__":
    main()
