"""The operations of AutoAugment and RandAugment. Each kind runs once for a whole batch, with a level per image."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as TF
from torch import Tensor


class Operation(NamedTuple):
    name: str
    amount: float = 0


class Kind(NamedTuple):
    """Operations that differ only in a row of numbers."""

    row: Callable[[Operation, int], Tensor]
    """Of an operation, at a side."""
    run: Callable[[Tensor, Tensor, int], Tensor]
    """On N x 3 x side x side bytes, with a row for each image, and the colour outside them."""


@cache
def table(operations: tuple[Operation, ...], side: int, device: torch.device) -> Tensor:
    """The rows of operations of one kind."""
    return torch.stack([KINDS[each.name].row(each, side) for each in operations]).to(device)


def _pixel_origins(operation: Operation, side: int) -> Tensor:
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
    return moved.view(1, -1).long()


def _warped(images: Tensor, origins: Tensor, fill: int) -> Tensor:
    return F.pad(images.flatten(2), (1, 0), value=fill).gather(2, origins.expand(-1, 3, -1)).view_as(images)


def _new_values(operation: Operation, _: int) -> Tensor:
    """What each of the 256 values becomes."""
    change = {
        "Brightness": TF.adjust_brightness,
        "Invert": lambda values, _: TF.invert(values),
        "Posterize": lambda values, bits: TF.posterize(values, int(bits)),
        "Solarize": TF.solarize,
    }[operation.name]
    return change(torch.arange(256, dtype=torch.uint8).view(1, 16, 16), operation.amount).flatten()


def _looked_up(images: Tensor, values: Tensor, _: int) -> Tensor:
    return values.gather(1, images.flatten(1).long()).view_as(images)


def _shares(operation: Operation, _: int) -> Tensor:
    """Of the image and of its duller version."""
    return torch.tensor([operation.amount, 1 - operation.amount]).view(2, 1, 1, 1)


def _blended(images: Tensor, duller: Tensor, shares: Tensor) -> Tensor:
    return (images * shares[:, 0]).addcmul_(duller, shares[:, 1]).clamp_(0, 255).to(torch.uint8)


def _saturated(images: Tensor, shares: Tensor, _: int) -> Tensor:
    return _blended(images, TF.rgb_to_grayscale(images).float(), shares)


def _contrasted(images: Tensor, shares: Tensor, _: int) -> Tensor:
    return _blended(images, TF.rgb_to_grayscale(images).float().mean((1, 2, 3), keepdim=True), shares)


def _sharpened(images: Tensor, shares: Tensor, _: int) -> Tensor:
    """The blur weighs a pixel 5 and each neighbour 1. The border stays as it is."""
    pixels = images.float()
    inner = pixels[:, :, 1:-1, 1:-1]
    blurred = F.avg_pool2d(pixels, 3, 1, divisor_override=1).add_(inner, alpha=4).div_(13).round_()
    inner.addcmul_(blurred.sub_(inner), shares[:, 1])
    return pixels.clamp_(0, 255).to(torch.uint8)


def _without_level(change: Callable[[Tensor], Tensor]) -> Kind:
    return Kind(lambda *_: torch.empty(0), lambda images, *_: change(images))


KINDS: dict[str, Kind] = {
    **dict.fromkeys(("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY"), Kind(_pixel_origins, _warped)),
    **dict.fromkeys(("Brightness", "Invert", "Posterize", "Solarize"), Kind(_new_values, _looked_up)),
    "Color": Kind(_shares, _saturated),
    "Contrast": Kind(_shares, _contrasted),
    "Sharpness": Kind(_shares, _sharpened),
    "AutoContrast": _without_level(TF.autocontrast),
    "Equalize": _without_level(TF.equalize),
}
