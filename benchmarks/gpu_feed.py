"""What reading images costs CREATE's first stage on `cub_b0_inc20`, on noise of CUB's size. Meant for a GPU.

python benchmarks/gpu_feed.py [--device cpu --short]

The stage runs with its feed, and with one epoch's batches made beforehand. The difference is the GPU's own work on
crops and augmentation, together with any wait for the host.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from statistics import median

import numpy as np
import torch
from timing import header, row

from cilbench.data.feed import Feed
from cilbench.data.store import Images
from cilbench.engine.batches import Reading
from cilbench.engine.conditions import Conditions
from cilbench.engine.growth import build, grow
from cilbench.engine.modes import training
from cilbench.engine.process import running_on
from cilbench.engine.training import Trainer
from cilbench.methods import Train
from cilbench.planning.options import Experiment
from cilbench.planning.plans import make_plans

WARM_UP_EPOCHS = 2


def epoch_seconds(epochs: Iterator[object], count: int) -> float:
    return median(np.diff([time.perf_counter() for _ in islice(epochs, count + 1)]))


def idle_share(epochs: Iterator[object], count: int) -> float:
    """Of the time from the GPU's first kernel to its last. The profiler slows the host, so this is an upper bound."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        list(islice(epochs, count))
    spans = [event.time_range for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    starts, ends = np.array(sorted((span.start, span.end) for span in spans)).T
    busy_until = np.maximum.accumulate(ends)
    return (starts[1:] - busy_until[:-1]).clip(0).sum() / (busy_until[-1] - starts[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--short", action="store_true", help="on a few tiny images, only to see that it runs")
    arguments = parser.parse_args()
    count, shape, timed = (4, (75, 100), 1) if arguments.short else (943, (375, 500), 5)
    small = {"backbone": "resnet8", "side": 72} if arguments.short else {}
    (plan,) = make_plans(Experiment.of(methods="create", protocol="cub_b0_inc20", **small))
    device, is_on_gpu = arguments.device, arguments.device.type == "cuda"
    conditions = Conditions(0, device, "bf16" if is_on_gpu else "float32", compile="graphs")
    pixels = np.random.default_rng(0).integers(256, size=count * 3 * shape[0] * shape[1], dtype=np.uint8)
    images = Images(pixels, np.array([shape] * count), np.arange(count) % 20)
    header("batches", "s/epoch", "GPU idle %")
    with running_on(device, plan.protocol):
        method = build(plan.kind, plan.config, plan.protocol, conditions)
        grow(method, plan.protocol.tasks[0], conditions)
        stage = next(stage for stage in method.stages(method.task) if isinstance(stage, Train))
        stage = replace(stage, recipe=stage.recipe.but(lr=1e-3))
        reading = Reading(Feed(images, range(20), plan.protocol, device), np.arange(count))
        for is_fed in (True, False):
            with training(method, stage):
                trainer = Trainer(method, stage, reading, [0], conditions)
                if not is_fed:
                    ready = list(islice(trainer.batches.since(0), trainer.steps_per_epoch))
                    trainer.batches.since = lambda step, ready=ready: cycle(ready)
                epochs = islice(filter(None, trainer.steps()), WARM_UP_EPOCHS, None)
                seconds = f"{epoch_seconds(epochs, timed):.3f}"
                row("fed" if is_fed else "ready", seconds, 100 * idle_share(epochs, timed) if is_on_gpu else "")


if __name__ == "__main__":
    main()
