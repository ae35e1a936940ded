"""Runs the published figures at full length, each under the conditions that it was made in, and prints the ledger.

python benchmarks/reproduce.py [--cifar PATH] [--cub PATH] [--minutes 9] [--out results/reproduce] [options of `run`]

Run it again to continue. Without --cifar, CIFAR-100 is downloaded; without --cub, the CUB rows are left out.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from timing import header, row

from cilbench.protocols.published import Published, published_figures
from cilbench.records.record import finished_records

CIFAR = "cifar100_b50_inc10"
ORDER = [
    (CIFAR, "create", "20 per class"),
    (CIFAR, "fecam", "none"),
    (CIFAR, "create", "3 per class"),
    (CIFAR, "create", "10 per class"),
    (CIFAR, "pass", "none"),
    (CIFAR, "der", "2000 in total"),
    (CIFAR, "beef", "20 per class"),
    *(
        (protocol, method, "20 per class")
        for protocol in ("cub_b0_inc20", "cub_b100_inc20")
        for method in ("create", "beef", "dsgd", "pshd")
    ),
]


def options_for(figure: Published) -> list[str]:
    options = ["--methods", figure.method, "--protocol", figure.protocol]
    if figure.protocol == CIFAR:  # CUB's conditions are its protocols' own
        options += ["--backbone", figure.backbone.lower().replace("-", ""), "--augment", figure.augmentation]
    if figure.exemplars != "none":
        options += ["--epc" if "class" in figure.exemplars else "--memory-total", figure.exemplars.split()[0]]
    return options


def print_ledger(figures: list[Published], out: Path) -> None:
    def pair(last: float | None, avg: float | None) -> str:
        return " / ".join("not given" if value is None else f"{value:.2f}" for value in (last, avg))

    measured = {}
    for record in sorted(finished_records(out), key=lambda record: (record.setup.epochs_scale == 1, record.started)):
        assert record.summary
        protocol, note = record.setup.protocol, " (shortened)" * (record.setup.epochs_scale != 1)
        rule = str(protocol.exemplars or "none").replace(",", "")
        measured[protocol.name, record.setup.method.name, rule] = pair(record.summary.last, record.summary.avg) + note
    header("`cilbench run`", "published Last / Avg", "measured Last / Avg")
    for key, figure in zip(ORDER, figures, strict=True):
        row(f"`{' '.join(options_for(figure))}`", pair(figure.last, figure.avg), measured.get(key, "not yet run"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cifar")
    parser.add_argument("--cub")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--out", type=Path, default=Path("results/reproduce"))
    arguments, rest = parser.parse_known_args()
    by_key = {(figure.protocol, figure.method, figure.exemplars): figure for figure in published_figures()}
    figures = [by_key[key] for key in ORDER]
    deadline = None if arguments.minutes is None else time.monotonic() + 60 * arguments.minutes
    failed = False
    for figure in figures:
        data = arguments.cifar if figure.protocol == CIFAR else arguments.cub
        if figure.protocol != CIFAR and not data:
            continue
        words = ["run", *options_for(figure), "--out", arguments.out, *(["--data", data] if data else []), *rest]
        process = subprocess.Popen([sys.executable, "-m", "cilbench", *words], stdout=sys.stderr)
        try:
            failed |= process.wait(deadline and deadline - time.monotonic()) != 0
        except subprocess.TimeoutExpired:
            process.terminate()  # it saves, and the next call goes on from there
            process.wait()
            break
    print_ledger(figures, arguments.out)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
