"""Builds a method and grows it task by task: the same for training, planning and loading."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cilbench.engine.conditions import Conditions
from cilbench.engine.device import place, seed_torch
from cilbench.methods import Method, MethodConfig, Protocol, Task
from cilbench.methods.core.backbone import Backbone
from cilbench.methods.core.registry import MethodType
from cilbench.methods.parts.backbones import make_backbone, wrapped
from cilbench.methods.parts.vit import require_vit
from cilbench.protocols.errors import UsageError

Network = Callable[[], torch.nn.Module]

_BUILD, _GROW = 1, 2


def build(
    kind: MethodType,
    config: MethodConfig,
    protocol: Protocol,
    conditions: Conditions,
    weights: Path | None = None,
    network: Network | None = None,
) -> Method[Any]:
    """`weights` is the file of a pre-trained backbone's, and `network` makes the user's own."""
    seed_torch(conditions.device, conditions.seed, _BUILD)
    with conditions.device:
        return kind(config, protocol, partial(_protocols_backbone, kind, protocol, weights, network))


def grow(method: Method[Any], task: Task, conditions: Conditions) -> None:
    device = conditions.device
    seed_torch(device, conditions.seed, _GROW, task.index)
    method.task = task
    width = method.kept_per_image
    with device, torch.no_grad():
        method.grow(task)
    if method.kept_per_image != width:
        raise UsageError(f"{method.name} changes `kept_per_image` as it grows: set it once, in `build`")
    if device.type != "meta":
        place(method, device, conditions.precision)


def _protocols_backbone(
    kind: MethodType, protocol: Protocol, weights: Path | None, network: Network | None
) -> Backbone:
    own = protocol.own_backbone
    backbone = (
        wrapped(network, own.dim, protocol.side) if network and own else make_backbone(protocol.backbone, protocol.side)
    )
    backbone.is_protocols = True
    if kind.needs_vit:
        require_vit(backbone, kind.name, protocol)
    if weights:
        backbone.layers.load_state_dict(torch.load(weights, weights_only=True))
    return backbone
