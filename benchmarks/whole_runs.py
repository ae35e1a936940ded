"""Whole runs, process start to exit, in seconds and in steps of the bare backbone.

python benchmarks/whole_runs.py --data minicifar.npz [--methods A,B] [--epochs-scale 0.1] [other options of `run`]
"""

import argparse
import subprocess
import sys

from timing import header, median_run, row, timed

from cilbench.methods.core.registry import built_in, built_in_modules

# The yardstick: eager, in PyTorch's default layout, in a fresh process so that no allocator setting of ours helps it.
_YARDSTICK = """
import statistics, sys, timeit, torch
from cilbench.methods.parts.backbones import make_backbone
backbone, images = make_backbone(sys.argv[1], 32), torch.randn(128, 3, 32, 32)
print(statistics.median(timeit.repeat(lambda: backbone(images).sum().backward(), number=1, repeat=15)))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--methods", default=",".join(name for name in built_in_modules() if not built_in(name).needs_vit)
    )
    parser.add_argument("--protocol", default="custom_b10_inc5")
    parser.add_argument("--backbone", default="resnet32")
    parser.add_argument("--epochs-scale", default="0.1")
    parser.add_argument("--repeats", type=int, default=3, help="the run of median length is shown")
    arguments, rest = parser.parse_known_args()
    step = float(subprocess.check_output([sys.executable, "-c", _YARDSTICK, arguments.backbone]))
    print(f"Yardstick: {1000 * step:.0f} ms for a step of {arguments.backbone} on the CPU, batch 128, 32 px.\n")
    header("method", "seconds", "yardstick steps", "training", "herding", "evaluation", "peak MB")
    for method in arguments.methods.split(","):
        options = ["--protocol", arguments.protocol, "--backbone", arguments.backbone, *rest]
        options += ["--methods", method, "--epochs-scale", arguments.epochs_scale]
        run = median_run(timed("run", *options) for _ in range(arguments.repeats))
        tasks = run.records[0].tasks
        row(
            method,
            run.seconds,
            round(run.seconds / step),
            sum(stage.seconds for task in tasks for stage in task.stages),
            sum(task.herding_seconds for task in tasks),
            sum(task.evaluation_seconds for task in tasks),
            round(run.peak_mb),
        )


if __name__ == "__main__":
    main()
