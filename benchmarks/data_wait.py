"""How long a GPU of a given pace would wait for images in the first stage of `cub_b0_inc20`. It needs no GPU.

python benchmarks/data_wait.py [--images-per-second 5000] [--epochs 200]

The real trainer and feed run on the meta device, so the host does all of its work and the device none. A clock stands
in for the GPU: it works through the steps that it has been given, and the host waits for it at each epoch's end.
"""

import argparse
import time
from unittest.mock import patch

import numpy as np
import torch
from timing import header, row

from cilbench.data import feed
from cilbench.data.store import Images
from cilbench.engine.batches import Reading
from cilbench.engine.conditions import Conditions
from cilbench.engine.training import Trainer
from cilbench.methods import Batch, Recipe, Train
from cilbench.planning.options import Experiment
from cilbench.planning.plans import make_plans

META = torch.device("meta")
IMAGES, SHAPE = 943, (375, 500)


class Paced(Trainer):
    images_per_second = 0.0
    busy_until = 0.0

    def step(self, batch: Batch) -> None:
        self.busy_until = max(self.busy_until, time.perf_counter()) + len(batch.labels) / self.images_per_second

    measure = step

    def _end_epoch(self, epoch: int) -> dict[str, float]:
        time.sleep(max(0, self.busy_until - time.perf_counter()))
        return {}


def share_waited(room: int, epochs: int) -> float:
    pixels = np.random.default_rng(0).integers(256, size=IMAGES * 3 * SHAPE[0] * SHAPE[1], dtype=np.uint8)
    images = Images(pixels, np.array([SHAPE] * IMAGES), np.zeros(IMAGES, dtype=int))
    source = feed.Feed(
        images, [0], make_plans(Experiment.of(methods="create", protocol="cub_b0_inc20"))[0].protocol, META
    )
    list(source.augmented(np.arange(512), 128, [0]))  # the meta device's first operations import their code
    stage = Train("base", dict, Recipe(epochs=epochs, lr=1))
    trainer = Paced(torch.nn.Linear(1, 1), stage, Reading(source, np.arange(IMAGES)), [0], Conditions(0, META))
    with patch.object(feed, "room_for_large_images", lambda _: room):
        start = time.perf_counter()
        list(trainer.steps())
    return 1 - epochs * IMAGES / Paced.images_per_second / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images-per-second", type=float, default=5000)
    parser.add_argument("--epochs", type=int, default=200)
    arguments = parser.parse_args()
    Paced.images_per_second = arguments.images_per_second
    header("crops", "epochs", "waiting %")
    row("on the device", arguments.epochs, 100 * share_waited(2**30, arguments.epochs))
    row("on the host", 10, 100 * share_waited(0, 10))


if __name__ == "__main__":
    main()
