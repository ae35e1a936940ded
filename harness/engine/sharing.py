"""Trains a stage of the first task once for all the runs in which it is equal.

Equality is observed, not declared. A method's loss has fixed shapes and reads no values, so every step runs the same
tensor operations: one traced step shows all that its code and settings do, and nothing that they do only later.
"""

import copy
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from cilbench.engine.code_digest import method_digest, modules_digest
from cilbench.engine.tensors import state_digest, tensor_digest
from cilbench.engine.training import set_modes
from cilbench.methods import Batch, Method, Train
from cilbench.protocols.values import digest

_LOOP = (
    *(f"cilbench.data.{name}" for name in ("augment", "crops", "feed", "policies")),
    *(f"cilbench.engine.{name}" for name in ("device", "training")),
    "cilbench.methods.config",
)
_MODULE_INTERNALS = set(vars(torch.nn.Module()))


class _Trace(TorchDispatchMode):
    """Hashes each operation with its constants and with where its tensors came from."""

    def __init__(self, known: Sequence[Tensor]) -> None:
        super().__init__()
        self.hash = hashlib.sha256()
        self.count = 0
        self.reads_values = False
        self.origins = WeakIdKeyDictionary({tensor: f"input {number}" for number, tensor in enumerate(known)})

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.hash.update(repr((str(func), tree_map_only(Tensor, self._origin, (args, kwargs)))).encode())
        self.reads_values |= "_local_scalar_dense" in str(func) or "nonzero" in str(func)
        result = func(*args, **(kwargs or {}))
        for output in tree_leaves(result):
            if isinstance(output, Tensor):
                self.count += 1
                self.origins[output] = self.count
        return result

    def _origin(self, tensor: Tensor) -> object:
        return self.origins.get(tensor) or tensor_digest(tensor)


def stage_key(method: Method[Any], stage_index: int, batch: Batch, *conditions: object) -> str | None:
    """Equal for stages that start from equal weights and take equal steps under equal `conditions`.

    None for a loss that changes plain attributes, which the stored weights would not bring back.
    """
    state = state_digest(method)
    trial = copy.deepcopy(method)
    stage = trial.stages(method.task)[stage_index]
    assert isinstance(stage, Train)
    trained = set_modes(trial, stage)
    attributes = _plain_attributes(trial)
    with _Trace([*batch, *trial.state_dict(keep_vars=True).values()]) as trace:
        terms = stage.loss(batch)
        torch.autograd.grad(torch.stack(list(terms.values())).sum(), trained, allow_unused=True)
    if attributes != _plain_attributes(trial):
        return None
    # A loss that reads values may take other branches later, on any of its settings.
    unobserved = (method.config.settings(), method.protocol.model_dump()) if trace.reads_values else None
    names = [name for name, parameter in trial.named_parameters() if parameter.requires_grad]
    code = modules_digest(*_LOOP), method_digest(type(method), outside_only=True), torch.__version__
    return digest(state, trace.hash.hexdigest(), stage.name, list(terms), names, code, unobserved, conditions)[:24]


def _plain_attributes(method: Method[Any]) -> list[tuple[str, str]]:
    pairs = (pair for module in method.modules() for pair in vars(module).items())
    return [(name, repr(value)) for name, value in pairs if name not in _MODULE_INTERNALS]
