"""Gradient steps for one stage."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cilbench.data.feed import Epoch, Feed, batch_edges
from cilbench.engine.capture import CapturedStep
from cilbench.engine.conditions import Conditions
from cilbench.engine.costs import peak_bytes
from cilbench.engine.device import seed_torch
from cilbench.methods import Batch, Recipe, Train
from cilbench.protocols.errors import Diverged


def make_optimizer(parameters: list[nn.Parameter], recipe: Recipe, rate: float | Tensor) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"lr": rate, "weight_decay": recipe.weight_decay, "fused": True}
    if recipe.optimizer == "adam":
        return torch.optim.Adam(parameters, betas=(recipe.momentum, 0.999), **shared)
    return torch.optim.SGD(parameters, momentum=recipe.momentum, **shared)


class Trainer:
    """Can stop after any step and go on from its `state_dict` with the same result."""

    def __init__(
        self, method: nn.Module, stage: Train, feed: Feed, rows: np.ndarray, seed: Sequence[int], conditions: Conditions
    ) -> None:
        """It trains those of the method's parameters that are not frozen."""
        parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
        if not parameters:
            raise ValueError(f"stage '{stage.name}' has nothing to train: all that it names is frozen")
        recipe, is_captured = stage.recipe.scaled(conditions.epochs_scale), conditions.compile == "graphs"
        self.method, self.recipe, self.feed, self.seed, self.is_captured = method, recipe, feed, seed, is_captured
        self.rows = rows.repeat(2) if len(rows) == 1 else rows  # BatchNorm needs two: here, two views
        # A recording would keep a plain number for ever.
        rate = torch.tensor(recipe.lr, device=feed.device) if is_captured else recipe.lr
        self.optimizer = make_optimizer(parameters, recipe, rate)
        self.batch_sizes: list[int] = np.diff(batch_edges(len(self.rows), recipe.batch_size)).tolist()
        self.steps_per_epoch = len(self.batch_sizes)
        self.steps_done = 0
        self.peak_bytes: int | None = None
        # An early step that is like the rest: the first may compile, and an epoch's last may be short.
        self.measured_step = self.steps_per_epoch if recipe.epochs > 1 else int(self.steps_per_epoch > 2)
        self.losses = self.compiled_losses = stage.losses
        if conditions.compile == "kernels":
            torch.compiler.reset()  # earlier stages' graphs would count against its limit of recompilations
            self.compiled_losses = [torch.compile(loss, dynamic=False) for loss in stage.losses]
        self.sums: dict[str, Tensor] = {}

    def steps(self) -> Iterator[dict[str, float] | None]:
        """Yields after each step: the epoch's mean losses if it has just ended."""
        device, step = self.feed.device, self.step
        if self.is_captured:
            step = CapturedStep(self.step, self.method, self.optimizer, self.batch_sizes, device)
        self.feed.expect(self.rows)
        batches = self.feed.epochs(self._epochs_left(), self.recipe.batch_size)
        batch = next(batches, None)
        while batch is not None:
            epoch = self.steps_done // self.steps_per_epoch
            self._set_rate(self.recipe.lr_at(epoch))
            seed_torch(device, *self.seed, self.steps_done)
            (self.measure if self.steps_done == self.measured_step else step)(batch)
            self.steps_done += 1
            # Before the losses are read, so that a GPU has its next images when that read has let it run dry.
            batch = next(batches, None)
            yield None if self.steps_done % self.steps_per_epoch else self._end_epoch(epoch)

    def _set_rate(self, rate: float) -> None:
        (group,) = self.optimizer.param_groups
        group["lr"] = group["lr"].fill_(rate) if self.is_captured else rate

    def _epochs_left(self) -> Iterator[Epoch]:
        first, skip = divmod(self.steps_done, self.steps_per_epoch)
        for epoch in range(first, self.recipe.epochs):
            shuffle, augment = ([*self.seed, epoch, purpose] for purpose in (1, 2))
            yield Epoch(np.random.default_rng(shuffle).permutation(self.rows), augment, skip if epoch == first else 0)

    def step(self, batch: Batch) -> None:
        # An epoch's odd last batch does not repay a compilation of its own.
        named: set[str] = set()
        for loss in self.compiled_losses if len(batch.labels) == self.recipe.batch_size else self.losses:
            terms = loss(batch)
            if twice := named & terms.keys():
                raise ValueError(f"two losses of one stage return a term named '{twice.pop()}'")
            named.update(terms)
            torch.stack(list(terms.values())).sum().backward()
            for name, term in terms.items():
                if name not in self.sums:
                    self.sums[name] = torch.zeros_like(term)
                self.sums[name].add_(term.detach())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def measure(self, batch: Batch) -> None:
        """A step, whose peak of memory is noted with the batch and the optimiser's state."""
        states = [value for state in self.optimizer.state.values() for value in state.values()]
        held = sum(tensor.nbytes for tensor in (*batch, *states) if isinstance(tensor, Tensor))
        peak = peak_bytes(lambda: self.step(batch), self.feed.device)
        self.peak_bytes = None if peak is None else held + peak

    def _end_epoch(self, epoch: int) -> dict[str, float]:
        """The epoch's only read from the device."""
        totals = torch.stack(list(self.sums.values())).tolist()
        losses = {name: total / self.steps_per_epoch for name, total in zip(self.sums, totals, strict=True)}
        for total in self.sums.values():
            total.zero_()  # a recorded step goes on adding to these very tensors
        for name, value in losses.items():
            if not math.isfinite(value):
                raise Diverged(f"the loss '{name}' became {value} in epoch {epoch + 1}")
        return losses

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done, "sums": self.sums, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        self.sums = {name: total.to(self.feed.device) for name, total in state["sums"].items()}
        # The groups' settings depend on `--compile`, which may have changed.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]["state"]})
