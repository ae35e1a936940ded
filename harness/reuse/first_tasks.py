"""Trains the stages of a first task once for all the runs in which they are the same.

Those are runs of the same code and settings that differ only in the exemplar rule, and runs of built-in methods that
declare the same `first_task`. What they share is a checkpoint taken after those stages.
"""

import re
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from cilbench.engine.tensors import state_digest, tensor_digest
from cilbench.methods import Method, Train
from cilbench.methods.core.registry import built_in, built_in_modules
from cilbench.protocols.values import digest
from cilbench.records.record import Setup
from cilbench.reuse.code import run_digest
from cilbench.reuse.methods import FixedMethod

FIRST_TASKS_FOLDER = "first-tasks"
_MODULE_INTERNALS = set(vars(nn.Module()))


def planned_key(fixed: FixedMethod, setup: Setup, recipes: object, is_balanced: bool) -> str:
    """What is known before a job starts. The last two describe the first task's stages."""
    protocol, name = setup.protocol, fixed.kind.first_task
    if name and fixed.entry is None:
        group = [module for other, module in built_in_modules().items() if built_in(other).first_task == name]
        method: object = name, run_digest(group)
        later = {"exemplars", "base", "step", "sizes"}
    else:
        method = setup.method.code, setup.method.settings
        # An outside method that reads the rule may let it into its first task.
        later = set() if re.search(r"\.exemplars\b|attr\(.*exemplars", fixed.own_text) else {"exemplars"}
    data = setup.data.fingerprint, setup.class_order_seed, protocol.first_classes, protocol.model_dump(exclude=later)
    return digest(method, recipes, data, setup.seed, is_balanced and protocol.exemplars)


def first_task_key(planned: str, method: Method[Any], arithmetic: dict[str, Any]) -> str:
    """Adds where the job runs, and the untrained method that it starts from."""
    trained = [stage for stage in method.stages(method.task) if isinstance(stage, Train)]
    losses = [getattr(loss, "__qualname__", "") for stage in trained for loss in stage.losses]
    return digest(planned, arithmetic, state_digest(method), losses)[:24]


def unsaved_state(method: nn.Module) -> dict[str, str]:
    """All that `state_dict` leaves out. A task that changes any of it cannot be handed to another run."""
    saved = method.state_dict().keys()
    values: dict[str, object] = {name: buffer for name, buffer in method.named_buffers() if name not in saved}
    for path, module in method.named_modules():
        values |= {f"{path}.{name}": value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
    return {name: repr(_content(value)) for name, value in values.items()}


def _content(value: object, depth: int = 6) -> object:
    """An object's `repr` may be only its address."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return tensor_digest(value) if isinstance(value, torch.Tensor) else digest(value.tolist())
    if isinstance(value, dict | list | tuple) and depth:
        return [_content(each, depth - 1) for each in (value.items() if isinstance(value, dict) else value)]
    is_plain_object = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType)
    return _content(vars(value), depth - 1) if is_plain_object and depth else value
