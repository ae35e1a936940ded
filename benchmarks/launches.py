"""The operations that the host would launch on a GPU, counted on the meta device. Views and allocations are free.

python benchmarks/launches.py
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from timing import header, row

from cilbench.data import feed
from cilbench.data.store import Images
from cilbench.engine.modes import training
from cilbench.methods import Batch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from dispatch import Operations
from support import grown, protocol_of

META = torch.device("meta")


def in_a_step(name: str, protocol: str, backbone: str, tasks: int) -> int:
    method = grown(name, protocol_of(protocol, backbone=backbone), tasks, device=META)
    batch = Batch(torch.empty(128, 3, 32, 32, device=META), torch.empty(128, dtype=torch.long, device=META))
    stage = method.stages(method.task)[0]
    with training(method, stage), Operations() as seen:
        for loss in stage.losses:
            torch.stack(list(loss(batch).values())).sum().backward()
    return len(seen.kernels)


def in_a_chunk(room: int) -> int:
    images = Images(np.zeros(3 * 375 * 500, dtype=np.uint8), np.array([[375, 500]]), np.zeros(1, dtype=int))
    source, rows = feed.Feed(images, [0], protocol_of("cub_b0_inc20"), META), np.zeros(640, dtype=int)
    with patch.object(feed, "room_for_large_images", lambda _: room):
        source.expect(rows)
    for _ in range(2):  # the first fills the tables of levels
        with Operations() as seen:
            list(source.augmented(rows, 128, [0]))
    return len(seen.kernels)


def main() -> None:
    header("work", "operations")
    row("Five batches of CUB, cropped on the host", in_a_chunk(0))
    row("Five batches of CUB, cropped on the device", in_a_chunk(2**30))
    row("CREATE's first task", in_a_step("create", "cifar100_b50_inc10", "resnet18", 1))
    row("CREATE's second task", in_a_step("create", "cifar100_b50_inc10", "resnet18", 2))
    row("BEEF's second task", in_a_step("beef", "cifar100_b50_inc10", "resnet18", 2))
    row("DER's tenth task", in_a_step("der", "cifar100_b0_inc10", "resnet18", 10))


if __name__ == "__main__":
    main()
