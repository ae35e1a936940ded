"""Times the pieces that a whole run is too coarse to show. Prints a Markdown table.

python benchmarks/parts.py [--device cuda] [--only WORD]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn

from cilbench.data.feed import Feed
from cilbench.data.store import Images
from cilbench.engine.conditions import Conditions
from cilbench.engine.evaluation import best_classes
from cilbench.engine.growth import build, grow
from cilbench.engine.herding import herd
from cilbench.engine.process import own_the_process, running_on
from cilbench.methods import Batch, Method
from cilbench.planning.options import Experiment
from cilbench.planning.plans import Plan, make_plans

Work = Callable[[], object]


def median_seconds(work: Work, device: torch.device, repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def plan(method: str, protocol: str) -> Plan:
    return make_plans(Experiment.of(methods=method, protocol=protocol))[0]


def in_last_task(planned: Plan, device: torch.device) -> Method:
    method = build(planned.kind, planned.config, planned.protocol, Conditions(0, device))
    for task in planned.protocol.tasks:
        grow(method, task, Conditions(0, device))
    return method


def create_head(device: torch.device) -> Work:
    method = in_last_task(plan("create", "cub_b0_inc20"), device)
    method.backbone = method.teacher[0] = nn.Identity()
    batch = Batch(torch.rand(128, 512, device=device, requires_grad=True), torch.randint(200, (128,), device=device))

    def step() -> None:
        method.zero_grad()
        sum(method.loss(batch).values()).backward()

    return step


def fecam_scores(device: torch.device) -> Work:
    method = in_last_task(plan("fecam", "cifar100_b50_inc10"), device)
    method.fit(torch.rand(5000, 512, device=device), torch.arange(5000, device=device) % 100)
    features = torch.rand(10_000, 512, device=device)
    own_task = torch.tensor([[0, 50]], device=device).expand(len(features), 2)
    return lambda: best_classes(method.classify, features, 100, own_task)


def herding(device: torch.device) -> Work:
    classes = torch.rand(50, 500, 512, device=device).unbind()
    return lambda: herd(classes, [20] * 50)


def augmentation(device: torch.device, protocol: str, count: int, shape: tuple[int, int]) -> Work:
    pixels = np.random.default_rng(0).integers(256, size=count * 3 * shape[0] * shape[1], dtype=np.uint8)
    images = Images(pixels, np.array([shape] * count), np.zeros(count, dtype=int))
    feed = Feed(images, [0], plan("create", protocol).protocol, device)
    return lambda: sum(1 for _ in feed.augmented(np.arange(count), 128, [0]))


def parts(device: torch.device) -> Iterator[tuple[str, Callable[[], Work]]]:
    yield "CREATE's head and losses: 200 classes, batch 128, forward and backward", lambda: create_head(device)
    yield "FeCAM's scores: 100 classes, 512 features, 10,000 images", lambda: fecam_scores(device)
    yield "Herding: 20 of 500 images for 50 classes, 512 features", lambda: herding(device)
    yield (
        "Strong augmentation: 4,000 images at 32 px",
        lambda: augmentation(device, "cifar100_b0_inc10", 4000, (32, 32)),
    )
    yield "Strong augmentation: 512 images to 224 px", lambda: augmentation(device, "cub_b0_inc20", 512, (188, 250))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="")
    parser.add_argument("--short", action="store_true", help="time each part once")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    own_the_process()
    print("| part | ms |\n|---|---:|")
    with running_on(device, plan("create", "cifar100_b0_inc10").protocol):
        for name, prepare in parts(device):
            if arguments.only in name:
                print(
                    f"| {name} | {1000 * median_seconds(prepare(), device, 1 if arguments.short else 5):,.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
