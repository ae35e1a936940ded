"""How reading data grows with its size, and what training without the decoded cache costs.

python benchmarks/reading.py [a dataset of real JPEG files]
"""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from timing import cold_and_warm, header, row, timed


def write_files(root: Path, count: int) -> Path:
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)):
        folder = root / ("train" if number % 1000 >= 100 else "test") / str(number % 100)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    return root


def write_grey_arrays(path: Path, megabytes: int) -> Path:
    count = megabytes * 10**6 // 64**2
    images, labels = np.random.default_rng(0).integers(256, size=(count, 64, 64), dtype=np.uint8), np.arange(count) % 10
    np.savez(path, x_train=images[1000:], y_train=labels[1000:], x_test=images[:1000], y_test=labels[:1000])
    return path


def main() -> None:
    header("`cilbench data` on", "cold s", "warm s", "peak MB")
    cases = [(f"{count:,} JPEG files of 32 px", write_files, "files", count) for count in (10_000, 100_000)]
    cases += [(f"{size:,} MB of grey arrays", write_grey_arrays, "grey.npz", size) for size in (200, 2000)]
    for title, write, name, size in cases:
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as apart:  # or its peak is inherited
            data = apart.submit(write, Path(scratch, name), size).result()
            cold, warm = cold_and_warm("data", data)
        row(title, cold.seconds, warm.seconds, round(cold.peak_mb))
    if len(sys.argv) > 1:
        header("SimpleCIL's first task, ResNet-18 at 224 px", "images a second")
        options = ["--methods", "simplecil", "--protocol", "custom_b0_inc20", "--data", sys.argv[1]]
        for title, gigabytes in (("decoded once", 20), ("decoded as read", 0)):
            with tempfile.TemporaryDirectory() as cache:
                (record,) = timed(
                    "run", *options, "--epochs-scale", 0.015, "--cache-gb", gigabytes, cache=Path(cache)
                ).records
            stage = record.tasks[0].stages[0]
            row(title, stage.images * stage.epochs / stage.seconds)


if __name__ == "__main__":
    main()
