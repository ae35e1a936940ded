"""How time and peak memory grow with the images, the classes and the image size, with a cold and a warm cache.

python benchmarks/scaling.py
"""

import tempfile
from pathlib import Path

from timing import cold_and_warm, header, row, write_noise

CASES = [
    # classes, images per class, side, classes per task
    (10, 500, 16, 5),
    (10, 5000, 16, 5),
    (100, 10, 8, 10),
    (1000, 10, 8, 10),
    (10, 10, 256, 5),
    (10, 100, 256, 5),
]


def main() -> None:
    header("classes x images, side", "tasks", "images trained on", "cold s", "warm s", "in stages s", "peak MB")
    for classes, per_class, side, step in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            data = write_noise(Path(scratch, "data.npz"), classes, per_class, side)
            options = ["--protocol", f"custom_b0_inc{step}", "--data", data, "--memory-total", max(20, classes)]
            options += ["--methods", "replay", "--backbone", "resnet8", "--epochs-scale", 0.001]
            cold, warm = cold_and_warm("run", *options)
        (record,) = warm.records
        images = sum(stage.images * stage.epochs for task in record.tasks for stage in task.stages)
        name = f"{classes:,} x {per_class:,}, {side} px"
        row(name, len(record.tasks), f"{images:,}", cold.seconds, warm.seconds, record.seconds, round(warm.peak_mb))


if __name__ == "__main__":
    main()
