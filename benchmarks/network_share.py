"""The share of training time that is the networks' forward and backward passes, in an ordinary CPU run.

python benchmarks/network_share.py METHODS DATA
"""

import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from timing import header, row

import cilbench
from cilbench.engine.process import own_the_process
from cilbench.engine.training import Trainer
from cilbench.records.record import read_record


def main() -> None:
    own_the_process()  # as the command line does
    spent = [0.0]

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def timing(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spent[0] += time.perf_counter() - start
            return result

        return timing

    step = Trainer.step

    def counted_step(trainer: Trainer, batch: Any) -> None:
        with (
            patch.object(trainer, "loss", counted(trainer.loss)),
            patch.object(trainer, "compiled_loss", counted(trainer.compiled_loss)),
            patch.object(torch.Tensor, "backward", counted(torch.Tensor.backward)),
        ):
            step(trainer, batch)

    header("method", "training s", "forward and backward s", "share %")
    for method in sys.argv[1].split(","):
        spent[0] = 0
        with tempfile.TemporaryDirectory() as out, patch.object(Trainer, "step", counted_step):
            options = {"backbone": "resnet32", "augment": "strong", "epochs_scale": 0.01, "device": "cpu"}
            frame = cilbench.run(method, "custom_b10_inc10", data=sys.argv[2], out=out, tracking_uri="none", **options)
            total = sum(stage.seconds for task in read_record(frame.folder[0]).tasks for stage in task.stages)
        row(method, total, spent[0], 100 * spent[0] / total)


if __name__ == "__main__":
    main()
