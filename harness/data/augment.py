"""The training recipes, applied to whole batches of bytes with a separate draw for each image.

Draws come from NumPy on the host, so they are the same on every device and nothing waits for the device.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.data.policies import Policy, auto_augment, rand_augment
from cilbench.protocols.protocol import Protocol


@dataclass(frozen=True)
class Augmentation:
    """Everything after the random resized crop of large images, in the order of these fields."""

    shift: int = 0
    flip: bool = True
    brightness: float = 0
    policy: Policy | None = None
    hole: int = 0
    hole_fill: int = 0

    @classmethod
    def of(cls, protocol: Protocol) -> Self:
        with_policy = protocol.augment in ("strong", "autoaugment")
        with_hole = protocol.augment in ("strong", "cutout")
        if protocol.has_small_images:
            digits = protocol.dataset == "digits"
            return cls(
                shift=1 if digits else min(4, protocol.side // 4),
                flip=not digits,
                brightness=0 if digits else 63 / 255,
                policy=auto_augment("cifar10") if with_policy else None,
                hole=min(16, protocol.side // 2) if with_hole else 0,
            )
        if protocol.is_cub:
            return cls(policy=rand_augment() if with_policy else None, hole=16 if with_hole else 0, hole_fill=127)
        if with_policy:
            return cls(brightness=63 / 255, policy=auto_augment("imagenet"))
        return cls(hole=16 if with_hole else 0)

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        """N x 3 x side x side bytes in, which may be overwritten, and the same out."""
        count, side = len(images), images.shape[-1]

        def on_device(draws: np.ndarray) -> Tensor:
            return torch.from_numpy(draws).to(images.device)

        if self.shift:
            images = shifted(images, self.shift, on_device(rng.integers(2 * self.shift + 1, size=(2, count))))
        images = images.contiguous()
        if self.flip:
            rows = on_device(np.flatnonzero(rng.random(count) < 0.5))
            images.index_copy_(0, rows, images.index_select(0, rows).flip(3))
        if self.brightness:
            factors = rng.uniform(1 - self.brightness, 1 + self.brightness, count).astype(np.float32)
            images = brightened(images, on_device(factors))
        if self.policy:
            self.policy.apply(images, self.policy.draw(count, rng))
        if self.hole:
            cut_out(images, self.hole, on_device(rng.integers(side, size=(2, count))), self.hole_fill)
        return images


def shifted(images: Tensor, padding: int, corners: Tensor) -> Tensor:
    """Pad with zeros and crop back to size, at each image's own (top, left)."""
    side = images.shape[-1]
    windows = F.pad(images.contiguous(), (padding,) * 4).unfold(2, side, 1).unfold(3, side, 1)
    return windows[torch.arange(len(images), device=images.device), :, corners[0], corners[1]]


def brightened(images: Tensor, factors: Tensor) -> Tensor:
    return images.float().mul_(factors.view(-1, 1, 1, 1)).clamp_(max=255).to(torch.uint8)


def cut_out(images: Tensor, size: int, centres: Tensor, fill: int) -> None:
    """Fill a square about each image's own (row, column), clipped to the image."""
    offsets = torch.arange(images.shape[-1], device=images.device) - centres[:, :, None]
    rows, columns = (offsets >= -(size // 2)) & (offsets < size // 2)
    inside = (rows[:, :, None] & columns[:, None, :])[:, None].to(torch.uint8)
    images.mul_(1 - inside).add_(inside, alpha=fill)
