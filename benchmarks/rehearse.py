"""`make gpu-check` and `make reproduce`, whole but shortened, on the CPU and on noise. It shows that they still run.

python benchmarks/rehearse.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ledger import GOALS
from timing import write_noise

ROOT = Path(__file__).parents[1]
SMALL = "--device cpu --side 8 --backbone resnet8 --preprocess model --epochs-scale 0.001"


def make(*words: str, cache: str) -> str:
    # What `make wheels` has fetched is for the GPU machine's Python, and need not import in this one.
    command = ["make", "--silent", f"PYTHON={sys.executable}", "TREE=build/rehearsal", "WHEELS=", *words]
    environment = os.environ | {"CILBENCH_CACHE": cache}
    output = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    print(output.stdout)
    output.check_returncode()
    return output.stdout


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        make("gpu-check", "DEVICE=cpu", "SHORT=1", cache=scratch)
        cifar, cub = (write_noise(Path(scratch, f"{classes}.npz"), classes, 2, 8) for classes in (100, 200))
        numbers = {str(number): goal for number, goal in enumerate(GOALS, start=1)}
        ranpac = next(number for number, goal in numbers.items() if goal.title == "RanPAC")
        others = ",".join(number for number in numbers if number != ranpac)
        for rows, further in ((others, ""), (ranpac, "--set ranpac.width=40")):  # its published width takes minutes
            options = f"OPTIONS={SMALL} --out {scratch} {further}"
            ledger = make("reproduce", f"CIFAR={cifar}", f"CUB={cub}", f"ROWS={rows}", options, cache=scratch)
    if ledger.count("not comparable") != len(GOALS):
        sys.exit("the ledger lacks a run, or takes a shortened one for a reproduction")


if __name__ == "__main__":
    main()
