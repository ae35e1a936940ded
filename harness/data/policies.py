"""AutoAugment and RandAugment for whole batches: draw every image's operation, then run each kind of them once."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from torch import Tensor
from torchvision.transforms import AutoAugment, AutoAugmentPolicy

from cilbench.data.operations import KINDS, Kind, Operation, table
from cilbench.data.transfer import on_device

IDENTITY = Operation("Identity")


@dataclass(frozen=True)
class Policy:
    """Two operations in a row for each image. `operations` lists every outcome that `draw` can give."""

    operations: tuple[Operation, ...]
    odds: np.ndarray
    """sub-policies x 2 x operations: the chance of each operation in each turn."""
    fill: int

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """2 x count indices into `operations`."""
        thresholds = self.odds.cumsum(2)[rng.integers(len(self.odds), size=count), :, :-1]
        return (rng.random((count, 2, 1)) >= thresholds).sum(2).T

    def apply(self, images: Tensor, drawn: np.ndarray) -> None:
        """Changes `images`, a contiguous N x 3 x H x W batch of bytes, in place."""
        for turn in drawn:
            groups = [np.flatnonzero(np.isin(turn, numbers)) for numbers in self._kinds.values()]
            places = [np.searchsorted(own, turn[rows]) for own, rows in zip(self._kinds.values(), groups, strict=True)]
            sent = on_device(np.stack([np.concatenate(groups), np.concatenate(places)]), images.device)
            parts = sent.split([len(rows) for rows in groups], dim=1)
            for (kind, numbers), (rows, place) in zip(self._kinds.items(), parts, strict=True):
                if len(rows):
                    levels = table(tuple(self.operations[n] for n in numbers), images.shape[-1], images.device)
                    images.index_copy_(0, rows, kind.run(images.index_select(0, rows), levels[place], self.fill))

    @cached_property
    def _kinds(self) -> dict[Kind, list[int]]:
        """Each one's indices into `operations`."""
        kinds: dict[Kind, list[int]] = {}
        for number, operation in enumerate(self.operations):
            if operation != IDENTITY:
                kinds.setdefault(KINDS[operation.name], []).append(number)
        return kinds


def _policy(sub_policies: list[list[list[tuple[Operation, float]]]], fill: int) -> Policy:
    """From each turn's operations with their chances; what is left over leaves the image alone."""
    named = {operation for turns in sub_policies for turn in turns for operation, _ in turn}
    operations = (*sorted(named - {IDENTITY}), IDENTITY)
    odds = np.zeros((len(sub_policies), 2, len(operations)))
    for number, turns in enumerate(sub_policies):
        for position, turn in enumerate(turns):
            for operation, chance in turn:
                odds[number, position, operations.index(operation)] += chance
    odds[:, :, -1] += 1 - odds.sum(2)
    return Policy(operations, odds, fill)


@cache
def auto_augment(dataset: str) -> Policy:
    """The learnt policy for "cifar10" or "imagenet" (Cubuk et al., 2019), with torchvision's tables."""

    def at(name: str, strength: float, sign: int) -> Operation:
        if name.startswith(("Shear", "Translate", "Rotate")):
            top = 30 if name == "Rotate" else 0.3 if name.startswith("Shear") else 150 / 331
            return Operation(name, sign * strength * top)
        if name in ("Brightness", "Color", "Contrast", "Sharpness"):
            return Operation(name, 1 + sign * strength * 0.9)
        return Operation(name, {"Posterize": round(8 - 4 * strength), "Solarize": 255 * (1 - strength)}.get(name, 0))

    sub_policies = [
        [[(at(name, (level or 0) / 9, sign), chance / 2) for sign in (1, -1)] for name, chance, level in turns]
        for turns in AutoAugment(AutoAugmentPolicy(dataset)).policies
    ]
    return _policy(sub_policies, fill=128)


@cache
def rand_augment() -> Policy:
    """FixMatch's pool (Sohn et al., 2020): any of 14 operations at a level from 1 to 9, applied half of the time."""
    pool = []
    for level in range(1, 10):
        for sign in (1, -1):
            pool += [IDENTITY, Operation("AutoContrast"), Operation("Equalize"), Operation("Rotate", sign * 3 * level)]
            pool += [Operation(name, 0.05 + 0.09 * level) for name in ("Brightness", "Color", "Contrast", "Sharpness")]
            pool += [Operation("Posterize", 4 + int(0.4 * level)), Operation("Solarize", 256 - int(25.6 * level))]
            pool += [Operation(name, sign * 0.03 * level) for name in ("ShearX", "ShearY", "TranslateX", "TranslateY")]
    turn = [(operation, 0.5 / len(pool)) for operation in pool]
    return _policy([[turn, turn]], fill=0)
