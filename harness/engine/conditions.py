"""What the engine is told about a run, beside the method and the data."""

from dataclasses import dataclass

import torch

from cilbench.records.record import Compile, Precision


@dataclass(frozen=True)
class Conditions:
    seed: int
    device: torch.device
    precision: Precision = "float32"
    compile: Compile = "off"
    epochs_scale: float = 1
