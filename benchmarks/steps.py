"""Each method's step in its third task, against the bare backbone passes that its maths needs.

python benchmarks/steps.py [--methods A,B] [--precision bf16] [--side 32|224]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from timing import header, row

from cilbench.data.feed import Feed
from cilbench.data.store import Images
from cilbench.engine.batches import Reading, random_batch
from cilbench.engine.conditions import Conditions
from cilbench.engine.device import place
from cilbench.engine.growth import build, grow
from cilbench.engine.modes import training
from cilbench.engine.process import own_the_process, running_on
from cilbench.engine.training import Trainer
from cilbench.methods import Drawn, Method, Train
from cilbench.methods.core.registry import built_in, built_in_modules
from cilbench.methods.parts.backbones import make_backbone
from cilbench.planning.options import Experiment
from cilbench.planning.plans import make_plans

SETTINGS = {32: ("cifar100_b50_inc10", "resnet32", 128), 224: ("cub_b100_inc20", "resnet18", 32)}
"""Protocol, backbone and batch size."""
VIT = "timm:vit_tiny_patch16_224"
"""For the methods that need one. They always run at 224 px, and time does not depend on the weights."""
NEEDS: dict[tuple[str, str], dict[str, int]] = {
    **{(name, "learn"): {"train": 1, "frozen": 1} for name in ("create", "icarl", "wa", "lwf", "nme-cr", "foster")},
    **{(name, "learn"): {"train": 1, "frozen": 2} for name in ("der", "dsgd", "pshd")},
    ("create", "balance"): {"statistics": 1, "frozen": 1},
    ("beef", "expand"): {"train": 2, "to the image": 3},
    ("beef", "fuse"): {"statistics": 2, "frozen": 1},
    ("foster", "compress"): {"train": 1, "frozen": 2},
    ("pass", "learn"): {"train": 4, "frozen": 4},
    **{(name, "learn"): {"train": 1, "frozen": 1} for name in ("bic", "lucir", "podnet", "ssre")},
    ("podnet", "balance"): {"train": 1, "frozen": 1},
    ("derpp", "learn"): {"train": 3},
    ("er-ace", "learn"): {"train": 2},
    ("il2a", "learn"): {"train": 5, "frozen": 5},
    ("tagfex", "learn"): {"train": 4, "frozen": 6},
    **{(name, "learn"): {"to the image": 1, "frozen": 1} for name in ("l2p", "dualprompt", "coda-prompt")},
    **{stage: {"to the image": 1} for stage in (("aper", "base"), ("ease", "learn"), ("inflora", "learn"))},
}
"""Any other stage needs one pass of `train`, but MEMO's, which needs one of its own forked network."""
CPU = torch.device("cpu")


def bare_pass(kind: str, network: torch.nn.Module, images: torch.Tensor) -> None:
    network.train(kind in ("train", "statistics")).requires_grad_(kind == "train")
    features = network(images.detach().requires_grad_(kind == "to the image"))
    if features.requires_grad:
        features.sum().backward()
        network.zero_grad()


def medians(works: list[Callable[[], object]], repeats: int = 3) -> list[float]:
    """In turns, so that a change in the machine's pace falls on all alike."""
    times = np.zeros((repeats + 1, len(works)))
    for turn, number in np.ndindex(times.shape):
        start = time.perf_counter()
        works[number]()
        times[turn, number] = time.perf_counter() - start
    return [statistics.median(own) for own in times[1:].T]


def time_stage(method: Method, stage: Train, size: int, conditions: Conditions) -> list[float]:
    protocol, batch = method.protocol, random_batch(method, stage, size, CPU)
    batch = batch._replace(replayed=tuple(random_batch(method, stage, size, CPU) for _ in batch.replayed))
    images = batch.images
    bare = make_backbone(protocol.backbone, protocol.side)
    place(bare, CPU, conditions.precision)
    needs = NEEDS.get((method.name, stage.name), {"train": 1})
    passes = [partial(bare_pass, kind, bare, images) for kind in needs]
    if method.name == "memo":
        passes = [lambda: method.features(images).sum().backward()]
    feed = Feed(Images(np.empty(0), np.ones((size, 2), dtype=int), np.zeros(size, dtype=int)), [0], protocol, CPU)
    with training(method, stage):
        trainer = Trainer(method, stage, Reading(feed, np.arange(size)), [0], conditions)
        step, *each = medians([partial(trainer.step, batch), *passes])
    return [step, float(np.dot(each, list(needs.values())))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", default=",".join(built_in_modules()))
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--side", type=int, choices=list(SETTINGS), default=32)
    arguments = parser.parse_args()
    protocol, backbone, size = SETTINGS[arguments.side]
    conditions = Conditions(0, CPU, arguments.precision)
    own_the_process()
    header("method", "stage", "step ms", "passes ms", "ratio")
    for name in arguments.methods.split(","):
        if (needs_vit := built_in(name).needs_vit) and arguments.side != 224:
            continue
        (plan,) = make_plans(Experiment.of(methods=name, protocol=protocol, backbone=VIT if needs_vit else backbone))
        with running_on(CPU, plan.protocol):
            method = build(plan.kind, plan.config, plan.protocol, conditions)
            # A method that freezes its backbone trains in the first task alone.
            for task in plan.protocol.tasks[: 3 if any(stage.recipe for stage in plan.tasks[2].stages) else 1]:
                grow(method, task, conditions)
            for stage in method.stages(method.task):
                if isinstance(stage, Train) and not isinstance(stage.data, Drawn):
                    step, passes = time_stage(method, stage, size, conditions)
                    row(method.name, stage.name, round(1000 * step), round(1000 * passes), step / passes)


if __name__ == "__main__":
    main()
