"""AutoAugment and RandAugment for whole batches: draw every image's operation, then run each operation once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as TF
from torch import Tensor
from torchvision.transforms import AutoAugment, AutoAugmentPolicy

from cilbench.data.transfer import on_device


class Operation(NamedTuple):
    name: str
    amount: float = 0


IDENTITY = Operation("Identity")

_COLOUR: dict[str, Callable[[Tensor, float], Tensor]] = {
    "AutoContrast": lambda images, _: TF.autocontrast(images),
    "Equalize": lambda images, _: TF.equalize(images),
    "Invert": lambda images, _: TF.invert(images),
    "Brightness": TF.adjust_brightness,
    "Color": TF.adjust_saturation,
    "Contrast": TF.adjust_contrast,
    "Sharpness": TF.adjust_sharpness,
    "Posterize": lambda images, bits: TF.posterize(images, int(bits)),
    "Solarize": TF.solarize,
}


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
            order = on_device(np.argsort(turn, kind="stable"), images.device)
            groups = order.split(np.bincount(turn, minlength=len(self.operations)).tolist())
            for operation, rows in zip(self.operations, groups, strict=True):
                if len(rows) and operation != IDENTITY:
                    images.index_copy_(0, rows, transform(images.index_select(0, rows), operation, self.fill))


def transform(images: Tensor, operation: Operation, fill: int) -> Tensor:
    if operation.name in _COLOUR:
        return _COLOUR[operation.name](images, operation.amount)
    origin = _pixel_origins(operation, images.shape[-1], images.device)
    pixels = F.pad(images.flatten(2), (1, 0), value=fill)
    return pixels.gather(2, origin.expand(*pixels.shape[:2], -1)).view_as(images)


@cache
def _pixel_origins(operation: Operation, side: int, device: torch.device) -> Tensor:
    """Nearest-neighbour warps only move pixels, so warping their numbers once serves every image. 0 is outside."""
    numbers = torch.arange(1.0, side * side + 1).view(1, side, side)
    name, amount = operation
    if name == "Rotate":
        moved = TF.rotate(numbers, amount)
    else:
        along = [amount, 0.0] if name.endswith("X") else [0.0, amount]
        if name.startswith("Shear"):
            shear = [math.degrees(math.atan(slope)) for slope in along]
            moved = TF.affine(numbers, 0.0, [0, 0], 1.0, shear, center=[0, 0])
        else:
            moved = TF.affine(numbers, 0.0, [int(share * side) for share in along], 1.0, [0.0, 0.0])
    return moved.flatten().long().to(device)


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
