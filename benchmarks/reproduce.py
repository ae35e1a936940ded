"""Runs the published figures at full length, each under the conditions that it was made in, and prints the ledger.

python benchmarks/reproduce.py [--cifar PATH] [--cub PATH] [--rows 1,2] [--minutes 9] [--out DIR] [options of `run`]

Run it again to continue. Without --cifar, CIFAR-100 is downloaded; without --cub, the CUB rows are left out.
Without a GPU it runs only the rows that two cores finish in hours, unless --rows names others.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch
from ledger import GOALS, Goal, print_ledger


def numbered(text: str) -> list[Goal]:
    by_number = {str(number): goal for number, goal in enumerate(GOALS, start=1)}
    try:
        return [by_number[number.strip()] for number in text.split(",")]
    except KeyError as error:
        raise argparse.ArgumentTypeError(f"the ledger has rows 1 to {len(GOALS)}, and no {error}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cifar")
    parser.add_argument("--cub")
    parser.add_argument("--rows", type=numbered)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default=Path("results/reproduce"))
    arguments, rest = parser.parse_known_args()
    has_gpu = arguments.device == "cuda" or (arguments.device == "auto" and torch.cuda.is_available())
    usual = [goal for goal in GOALS if (has_gpu or goal.suits_a_cpu) and (arguments.cub or not goal.is_on_cub)]
    deadline = None if arguments.minutes is None else time.monotonic() + 60 * arguments.minutes
    failed = False
    for goal in arguments.rows or usual:
        data = arguments.cub if goal.is_on_cub else arguments.cifar
        words = [*goal.options, "--device", arguments.device, "--out", arguments.out, *["--data", data] * bool(data)]
        process = subprocess.Popen([sys.executable, "-m", "cilbench", "run", *words, *rest], stdout=sys.stderr)
        try:
            failed |= process.wait(deadline and deadline - time.monotonic()) != 0
        except subprocess.TimeoutExpired:
            process.terminate()  # it saves, and the next call goes on from there
            process.wait()
            break
    print_ledger(arguments.out)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
