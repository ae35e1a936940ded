"""What a method asks the engine to do in a task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor, nn

from cilbench.methods.core.config import Recipe


class Batch(NamedTuple):
    images: Tensor
    """Augmented and normalised, N x 3 x side x side."""
    labels: Tensor
    """Positions in the class order."""
    kept: Tensor | None = None
    """N x the method's `kept_per_image`, if that is set. What a loss writes into it stays with the images."""
    epoch: Tensor | None = None
    """Of a `Train` stage, from 0."""
    second_view: Tensor | None = None
    """The same images augmented anew, if the stage has `two_views`."""
    replayed: tuple["Batch", ...] = ()
    """The stage's `replay`, unless its pool is empty. Their `kept` is only for reading."""

    def tensors(self) -> Iterator[Tensor]:
        yield from (part for part in self if isinstance(part, Tensor))
        for batch in self.replayed:
            yield from batch.tensors()

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        own: dict[str, Any] = {name: change(part) for name, part in self._asdict().items() if isinstance(part, Tensor)}
        return self._replace(**own, replayed=tuple(batch.map(change) for batch in self.replayed))


class Pool(Enum):
    """The training images that a stage may read. The engine picks them, so old data is always paid for."""

    NEW = "new classes"
    NEW_AND_EXEMPLARS = "new classes and exemplars"
    BALANCED_HERDED = "exemplars, and as many herded new images"
    BALANCED_RANDOM = "exemplars, and as many random new images"
    EXEMPLARS = "exemplars"
    HELD_OUT = "as many of each class as a tenth of an old class's exemplars"
    NOT_HELD_OUT = "the other new images and exemplars"


@dataclass(frozen=True)
class Replays:
    """`count` further batches for each step, each of `size` images drawn from the pool without replacement."""

    pool: Pool
    size: int
    count: int = 1

    def __post_init__(self) -> None:
        if self.size < 2 or self.count < 1:
            raise ValueError("a replay is at least 1 batch of at least 2 images")


@dataclass(frozen=True)
class Drawn:
    """In place of a pool: each epoch has the `count` inputs and labels that `draw` makes, shuffled into batches."""

    draw: Callable[[], tuple[Tensor, Tensor]]
    count: int


Part = nn.Module | nn.Parameter

LOGGED = "log/"
"""A term whose name starts with this is logged, and not added to the loss."""


Loss = Callable[[Batch], dict[str, Tensor]]


@dataclass(frozen=True)
class Train:
    """Gradient steps on the sum of the named terms that `loss` returns."""

    name: str
    loss: Loss
    recipe: Recipe
    data: Pool | Drawn = Pool.NEW_AND_EXEMPLARS
    trains: Sequence[Part] | None = None
    """The modules and parameters that move. By default all but the teachers."""
    updates_batch_norm: Sequence[nn.Module] | None = None
    """The modules whose BatchNorm layers use and track batch statistics. By default those in `trains`."""
    freezes: Sequence[Part] = ()
    """Parts of those modules that are left out of both."""
    further_losses: Sequence[Loss] = ()
    """More terms of the same step. Each runs after the backward pass of the one before, and so in its memory."""
    replay: Replays | None = None
    two_views: bool = False
    rate_factors: Mapping[Part, float] = field(default_factory=dict)
    """Parts that learn at a multiple of the recipe's rate."""

    def __post_init__(self) -> None:
        if isinstance(self.data, Drawn) and (self.replay or self.two_views):
            raise ValueError(f"stage '{self.name}' draws its own inputs, and so has no replay or second view")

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


@dataclass(frozen=True)
class Visit:
    """One pass over shuffled, augmented batches, which takes no step and leaves BatchNorm's statistics as they were."""

    name: str
    visit: Callable[[Batch], None]
    batch_size: int = 128
    data: Pool = Pool.NEW
    gradients: bool = False
    """Whether it runs in train mode with gradients, which are cleared after each batch. Otherwise in eval mode."""
    then: Callable[[], None] | None = None
    """Runs after the last batch, without gradients."""


Stage = Train | Fit | Visit
