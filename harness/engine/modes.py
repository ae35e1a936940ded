"""Which of a method's weights move in a stage, and which of its layers are in train mode."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from cilbench.methods import Train
from cilbench.methods.core.roles import Role, with_roles
from cilbench.methods.core.stages import Part


def tracks_statistics(module: nn.Module) -> bool:
    """BatchNorm and its kin."""
    return hasattr(module, "track_running_stats")


def frozen_names(method: nn.Module) -> list[str]:
    return [name for name, parameter in method.named_parameters() if not parameter.requires_grad]


def freeze_only(method: nn.Module, names: Iterable[str]) -> None:
    frozen = set(names)
    for name, parameter in method.named_parameters():
        parameter.requires_grad_(name not in frozen)


@contextmanager
def training(method: nn.Module, stage: Train) -> Iterator[list[nn.Parameter]]:
    """Freezes for a while all that the stage does not name, and gives what it trains."""
    free = [parameter for parameter in method.parameters() if parameter.requires_grad]
    try:
        yield set_modes(method, stage)
    finally:
        for parameter in free:
            parameter.requires_grad_()


def set_modes(method: nn.Module, stage: Train) -> list[nn.Parameter]:
    """What the method has frozen itself stays frozen, with its BatchNorm statistics unless the stage names those."""
    named = [method] if stage.trains is None else stage.trains
    trained = _parts(named)
    trained -= _parts([module for module in method.modules() if _is_frozen(module)])
    tracking = trained if stage.updates_batch_norm is None else _parts(stage.updates_batch_norm)
    left_out, moving, single = _parts(stage.freezes), set[nn.Parameter](), _single_parameters(named)
    for module, role in with_roles(method):
        is_student = role is not Role.TEACHER and module not in left_out
        module.training = is_student and module in (tracking if tracks_statistics(module) else trained)
        if is_student:
            own = set(module.parameters(recurse=False))
            moving |= own if module in trained else own & single
    moving -= _single_parameters(stage.freezes)
    for parameter in method.parameters():
        parameter.requires_grad_(parameter.requires_grad and parameter in moving)
    return [parameter for parameter in method.parameters() if parameter.requires_grad]


def _parts(named: Iterable[Part]) -> set[nn.Module]:
    return {part for module in named if not isinstance(module, nn.Parameter) for part in module.modules()}


def _single_parameters(named: Iterable[Part]) -> set[nn.Parameter]:
    return {part for part in named if isinstance(part, nn.Parameter)}


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}
