"""The memory that a stage will need, from what its losses hold on the meta device."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from graphlib import TopologicalSorter
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from cilbench.engine.batches import random_batch
from cilbench.engine.costs import held_bytes
from cilbench.engine.modes import training
from cilbench.methods import Batch, Method, Train
from cilbench.methods.core.stages import Loss
from cilbench.records.record import Precision

_IN_FLIGHT = 2
"""A layer reads one tensor while it writes the next, forward and backward."""


def estimated_peak(method: Method[Any], stage: Train, images: int, precision: Precision) -> int | None:
    """In bytes of tensors, as `peak_mb` counts them. None for a loss that needs real values."""
    batch = random_batch(method, stage, max(2, min(images, stage.recipe.batch_size)), "meta")
    with training(method, stage) as parameters:
        try:
            activations = max(_activation_bytes(method, loss, batch, precision) for loss in stage.losses)
        except (RuntimeError, TypeError):
            return None
    gradient_and_state = 3 if stage.recipe.optimizer == "adam" else 2
    optimising = gradient_and_state * sum(parameter.nbytes for parameter in parameters)
    return held_bytes(method) + optimising + sum(part.nbytes for part in batch.tensors()) + activations


def _activation_bytes(method: Method[Any], loss: Loss, batch: Batch, precision: Precision) -> int:
    def size(tensor: Tensor, in_float32: int) -> int:
        # The meta device has no autocast. Maps and tokens are the backbone's, and so in its precision.
        is_halved = precision == "bf16" and tensor.dtype == torch.float32 and tensor.ndim > 2
        return in_float32 // (2 if is_halved else 1)

    terms, outputs = _with_outputs(method, loss, batch)
    counted = {tensor.untyped_storage() for tensor in chain(method.parameters(), method.buffers(), batch.tensors())}
    held = peak = 0
    for tensor in _saved_tensors(terms):
        if (storage := tensor.untyped_storage()) not in counted:
            counted.add(storage)
            own = size(tensor, storage.nbytes())
            held += own
            # When the backward pass gets here, it has freed all that came later.
            peak = max(peak, held + _IN_FLIGHT * own * tensor.is_floating_point())
    has_begun = False
    for output in outputs:  # of teachers and frozen parts, which keep nothing
        has_begun |= output.requires_grad
        if not output.requires_grad:
            peak = max(peak, held * has_begun + _IN_FLIGHT * size(output, output.nbytes))
    return peak


def _with_outputs(method: Method[Any], loss: Loss, batch: Batch) -> tuple[Iterable[Tensor], list[Tensor]]:
    """The loss's terms, and what each layer gave on the way."""
    outputs: list[object] = []
    with ExitStack() as hooks:
        for module in method.modules():
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: outputs.append(output)))
        return loss(batch).values(), [output for output in outputs if isinstance(output, Tensor)]


def _saved_tensors(terms: Iterable[Tensor]) -> Iterator[Tensor]:
    """Earliest first. They are read off the graph, since hooks on them do not work with `torch.func.grad`."""
    waiting, inputs = [term.grad_fn for term in terms if term.grad_fn], {}
    while waiting:
        if (node := waiting.pop()) not in inputs:
            inputs[node] = [earlier for earlier, _ in node.next_functions if earlier]
            waiting += inputs[node]
    for node in TopologicalSorter(inputs).static_order():
        kept = (getattr(node, name) for name in dir(node) if name.startswith("_saved_"))
        yield from (value for value in kept if isinstance(value, Tensor))
