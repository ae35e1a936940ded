"""Builds a method and grows it task by task: the same for training, planning and loading."""

from pathlib import Path
from typing import Any

import torch

from cilbench.engine.device import place, seed_torch
from cilbench.methods import Method, MethodConfig, Protocol, Task
from cilbench.methods.parts.backbones import Backbone
from cilbench.methods.registry import MethodType
from cilbench.reporting.records import Precision

_BUILD, _GROW = 1, 2


def build(kind: MethodType, config: MethodConfig, protocol: Protocol, device: torch.device, seed: int) -> Method[Any]:
    seed_torch(device, seed, _BUILD)
    with device:
        return kind(config, protocol)


def grow(
    method: Method[Any], task: Task, device: torch.device, precision: Precision, seed: int, weights: Path | None = None
) -> None:
    """`weights` is the file of a pre-trained backbone's, for those that the method has just made."""
    _give_weights(method, weights)
    seed_torch(device, seed, _GROW, task.index)
    method.task = task
    with device, torch.no_grad():
        method.grow(task)
    _give_weights(method, weights)
    if device.type != "meta":
        place(method, device, precision)


def _give_weights(method: Method[Any], weights: Path | None) -> None:
    for module in method.modules():
        if weights and isinstance(module, Backbone) and module.awaits_weights:
            module.load_pretrained(torch.load(weights, weights_only=True))
