"""Marks on a method's modules, from which the engine knows what to freeze and what to charge for."""

import copy
from collections.abc import Iterator
from enum import Enum, auto

from torch import Tensor, nn


class Role(Enum):
    """Ordered from most to least needed; a module inside a marked one is needed no more than it."""

    PREDICTS = auto()
    AUXILIARY = auto()
    TRAINING_ONLY = auto()
    TEACHER = auto()


def predicting[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Counts in #P and MB, as an unmarked module does. For a copy of a marked one."""
    return _marked(module, Role.PREDICTS)


def auxiliary[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Kept between tasks but unused in prediction: it counts in MB and not in #P."""
    return _marked(module, Role.AUXILIARY)


def training_only[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Made afresh in every task: it counts in neither MB nor #P."""
    return _marked(module, Role.TRAINING_ONLY)


class Scratch(nn.Module):
    """A tensor that `grow` makes afresh for each task. It is in checkpoints, and training-only."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values: Tensor = nn.Buffer(values.detach().clone())
        training_only(self)


def teacher_of[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """A training-only copy that stays frozen and in eval mode in every stage."""
    return _marked(copy.deepcopy(module).requires_grad_(False).eval(), Role.TEACHER)


def with_roles(module: nn.Module, outer: Role = Role.PREDICTS) -> Iterator[tuple[nn.Module, Role]]:
    role = max(outer, getattr(module, "_role", outer), key=lambda role: role.value)
    yield module, role
    for child in module.children():
        yield from with_roles(child, role)


def _marked[ModuleT: nn.Module](module: ModuleT, role: Role) -> ModuleT:
    vars(module)["_role"] = role
    return module
