"""A method's settings, and how a user overrides them."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from cilbench.protocols.errors import UsageError, first_problem, unknown
from cilbench.protocols.limits import MAX_EPOCHS
from cilbench.protocols.values import Value, flatten


class Recipe(Value):
    """How one stage is optimised. The learning rate moves once an epoch."""

    epochs: int = Field(ge=1, le=MAX_EPOCHS)
    lr: PositiveFloat
    batch_size: int = Field(default=128, ge=2)
    weight_decay: NonNegativeFloat = 5e-4
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """SGD's momentum, or Adam's first beta."""
    milestones: tuple[PositiveInt, ...] = ()
    """Epochs at which the rate is multiplied by `decay`."""
    decay: PositiveFloat = 0.1
    schedule: Literal["cosine", "quarter-cosine", "constant"] = "cosine"
    """What the rate follows where there are no milestones."""

    @classmethod
    def like(cls, other: "Recipe", **changes: Any) -> Self:
        return cls.model_validate(dict(other) | changes)

    def but(self, **changes: Any) -> "Recipe":
        return Recipe.like(self, **changes)

    def scaled(self, factor: float) -> Self:
        def scale(epochs: int) -> int:
            return max(1, math.floor(epochs * factor + 0.5))

        return self.model_copy(update={"epochs": scale(self.epochs), "milestones": tuple(map(scale, self.milestones))})

    def for_pretrained(self, is_vit: bool = False) -> "Recipe":
        return self

    def lr_at(self, epoch: int) -> float:
        if self.milestones:
            return self.lr * self.decay ** sum(epoch >= milestone for milestone in self.milestones)
        if self.schedule == "constant":
            return self.lr
        if self.schedule == "quarter-cosine":  # as CODA-Prompt released it: one epoch late, and just short of zero
            return self.lr * math.cos(0.495 * math.pi * max(0, epoch - 1) / max(1, self.epochs - 1))
        return self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2


class FromScratch(Recipe):
    """A recipe made for random weights, whose rate would erase pre-trained ones."""

    def for_pretrained(self, is_vit: bool = False) -> Recipe:
        """Capped at what fine-tuning commonly uses. SGD at a ResNet's rate can leave a ViT at chance."""
        shortened = self.scaled(min(1, 20 / self.epochs))
        return shortened.but(lr=min(self.lr, 1e-4 if self.optimizer == "adam" else 0.001 if is_vit else 0.01))


class Departure(Value):
    """Defaults that are not those of their source."""

    settings: dict[str, Any]
    reason: str


class Range(NamedTuple):
    """The values that `cilbench tune` tries for a setting: whole numbers if both ends are."""

    low: float
    high: float
    log: bool = True


class MethodConfig(Value):
    """The base of every method's settings. Users write a field `lambda_` as `lambda`."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.removesuffix("_"),
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    source: str = "the method's own"
    """Where these defaults come from."""
    departures: tuple[Departure, ...] = ()

    def settings(self) -> dict[str, Any]:
        """Every value that a user can set, by its dotted name."""
        return flatten(self.model_dump(mode="json", exclude={"source", "departures"}))

    def departing(self, reason: str, **changes: Any) -> Self:
        """With changes to the source's values. Records and tables give the reason wherever one of them is in force."""
        changed, before = self.model_copy(update=changes), self.settings()
        settings = {name: value for name, value in changed.settings().items() if value != before.get(name)}
        departure = Departure(settings=settings, reason=reason)
        return changed.model_copy(update={"departures": (*self.departures, departure)})

    def notes(self) -> tuple[str, ...]:
        settings = self.settings().items()
        return tuple(each.reason for each in self.departures if any(pair in settings for pair in each.settings.items()))

    @property
    def provenance(self) -> str:
        return self.source + "".join(f"; but {note}" for note in self.notes())

    def recipes(self) -> dict[str, Recipe]:
        return {name: value for name, value in self if isinstance(value, Recipe)}

    def overridden(self, overrides: Mapping[str, Any], method: str) -> Self:
        known = self.settings()
        values = self.model_dump()
        for name, value in overrides.items():
            if name not in known:
                raise unknown("setting", f"{method}.{name}", [f"{method}.{option}" for option in known])
            *parents, leaf = name.split(".")
            owner = values
            for parent in parents:
                owner = owner[parent]
            owner[leaf] = _parsed(value, like=known[name])
        try:
            return self.model_validate(values)
        except ValidationError as error:
            raise UsageError(first_problem(error, f"{method}.")) from None


def _parsed(value: Any, like: Any) -> Any:
    """Text from a command line, for the two kinds of value that pydantic does not read from text."""
    if not isinstance(value, str) or isinstance(like, str):
        return value
    if isinstance(like, list):
        return [item.strip() for item in value.strip("[]() ").split(",") if item.strip()]
    return None if value.lower() in ("none", "null") else value
