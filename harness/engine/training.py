"""Gradient steps for one stage."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.engine.batches import Batches, Reading
from cilbench.engine.capture import CapturedStep
from cilbench.engine.conditions import Conditions
from cilbench.engine.costs import peak_bytes
from cilbench.engine.device import seed_torch
from cilbench.methods import Batch, Recipe, Train
from cilbench.methods.core.stages import LOGGED
from cilbench.protocols.errors import Diverged


def make_optimizer(groups: list[dict[str, Any]], recipe: Recipe) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"weight_decay": recipe.weight_decay, "fused": True}
    if recipe.optimizer == "adam":
        return torch.optim.Adam(groups, betas=(recipe.momentum, 0.999), **shared)
    return torch.optim.SGD(groups, momentum=recipe.momentum, **shared)


def by_rate_factor(parameters: list[nn.Parameter], stage: Train) -> dict[float, list[nn.Parameter]]:
    factors = {
        parameter: factor
        for part, factor in stage.rate_factors.items()
        for parameter in (part.parameters() if isinstance(part, nn.Module) else [part])
    }
    groups = defaultdict(list)
    for parameter in parameters:
        groups[factors.get(parameter, 1.0)].append(parameter)
    return groups


def total_of(terms: dict[str, Tensor]) -> Tensor:
    return torch.stack([term for name, term in terms.items() if not name.startswith(LOGGED)]).sum()


class Trainer:
    """Can stop after any step and go on from its `state_dict` with the same result."""

    def __init__(
        self, method: nn.Module, stage: Train, reading: Reading, seed: Sequence[int], conditions: Conditions
    ) -> None:
        """It trains those of the method's parameters that are not frozen."""
        parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
        if not parameters:
            raise ValueError(f"stage '{stage.name}' has nothing to train: all that it names is frozen")
        recipe, is_captured = stage.recipe.scaled(conditions.epochs_scale), conditions.compile == "graphs"
        self.method, self.recipe, self.seed, self.is_captured = method, recipe, seed, is_captured
        self.batches, self.device = Batches(stage, recipe, reading, seed), conditions.device
        # A recording would keep a plain number for ever.
        groups = [
            {"params": own, "factor": factor, "lr": torch.zeros((), device=self.device) if is_captured else 0.0}
            for factor, own in by_rate_factor(parameters, stage).items()
        ]
        self.optimizer = make_optimizer(groups, recipe)
        self._set_rate(recipe.lr)
        self.steps_per_epoch = len(self.batches.sizes)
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
        device, captured = self.device, None
        if self.is_captured:
            captured = CapturedStep(self.step, self.method, self.optimizer, self.batches.sizes, device)
        batches = self.batches.since(self.steps_done)
        batch = next(batches, None)
        while batch is not None:
            epoch = self.steps_done // self.steps_per_epoch
            self._set_rate(self.recipe.lr_at(epoch))
            seed_torch(device, *self.seed, self.steps_done)
            if self.steps_done == self.measured_step:
                self.measure(batch)
            elif captured:  # a recording keeps its activations' memory, so the measured step would need it twice
                captured(batch, may_record=self.steps_done > self.measured_step)
            else:
                self.step(batch)
            self.steps_done += 1
            # Before the losses are read, so that a GPU has its next images when that read has let it run dry.
            batch = next(batches, None)
            yield None if self.steps_done % self.steps_per_epoch else self._end_epoch(epoch)

    def _set_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            own = rate * group["factor"]
            group["lr"] = group["lr"].fill_(own) if self.is_captured else own

    def step(self, batch: Batch) -> None:
        # An epoch's odd last batch does not repay a compilation of its own.
        named: set[str] = set()
        for loss in self.compiled_losses if len(batch.labels) == self.recipe.batch_size else self.losses:
            terms = loss(batch)
            if twice := named & terms.keys():
                raise ValueError(f"two losses of one stage return a term named '{twice.pop()}'")
            named.update(terms)
            total_of(terms).backward()
            for name, term in terms.items():
                if name not in self.sums:
                    self.sums[name] = torch.zeros_like(term, dtype=torch.float32)
                self.sums[name].add_(term.detach())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def measure(self, batch: Batch) -> None:
        """A step, whose peak of memory is noted with the batch and the optimiser's state."""
        states = [value for state in self.optimizer.state.values() for value in state.values()]
        held = sum(tensor.nbytes for tensor in (*batch.tensors(), *states) if isinstance(tensor, Tensor))
        peak = peak_bytes(lambda: self.step(batch), self.device)
        self.peak_bytes = None if peak is None else held + peak

    def _end_epoch(self, epoch: int) -> dict[str, float]:
        """The epoch's only read from the device."""
        totals = torch.stack(list(self.sums.values())).tolist()
        losses = {name: total / self.steps_per_epoch for name, total in zip(self.sums, totals, strict=True)}
        for total in self.sums.values():
            total.zero_()  # a recorded step goes on adding to these very tensors
        for name, value in losses.items():
            if not (math.isfinite(value) or name.startswith(LOGGED)):
                raise Diverged(f"the loss '{name}' became {value} in epoch {epoch + 1}")
        return {name: value for name, value in losses.items() if math.isfinite(value)}

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done, "sums": self.sums, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        self.sums = {name: total.to(self.device) for name, total in state["sums"].items()}
        # The groups' settings depend on `--compile`, which may have changed.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]["state"]})
