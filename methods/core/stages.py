"""What a method asks the engine to do in a task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from torch import Tensor, nn

from cilbench.methods.core.config import Recipe


class Batch(NamedTuple):
    images: Tensor
    """Augmented and normalised, N x 3 x side x side."""
    labels: Tensor
    """Positions in the class order."""


class Pool(Enum):
    """The training images that a stage may read. The engine picks them, so old data is always paid for."""

    NEW = "new classes"
    NEW_AND_EXEMPLARS = "new classes and exemplars"
    BALANCED_HERDED = "exemplars, and as many herded new images"
    BALANCED_RANDOM = "exemplars, and as many random new images"


Loss = Callable[[Batch], dict[str, Tensor]]


@dataclass(frozen=True)
class Train:
    """Gradient steps on the sum of the named terms that `loss` returns."""

    name: str
    loss: Loss
    recipe: Recipe
    data: Pool = Pool.NEW_AND_EXEMPLARS
    trains: Sequence[nn.Module] | None = None
    """The modules whose weights move. By default all but the teachers."""
    updates_batch_norm: Sequence[nn.Module] | None = None
    """The modules whose BatchNorm layers use and track batch statistics. By default those in `trains`."""
    freezes: Sequence[nn.Module] = ()
    """Parts of those modules that are left out of both."""
    further_losses: Sequence[Loss] = ()
    """More terms of the same step. Each runs after the backward pass of the one before, and so in its memory."""

    @property
    def losses(self) -> list[Loss]:
        return [self.loss, *self.further_losses]


@dataclass(frozen=True)
class Fit:
    """One pass in eval mode; `fit` gets all the features and their labels."""

    name: str
    fit: Callable[[Tensor, Tensor], None]
    data: Pool = Pool.NEW
    augmented: bool = False


Stage = Train | Fit
