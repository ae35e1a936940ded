"""The training recipes, applied to whole batches of bytes with a separate draw for each image.

Draws come from NumPy on the host, so they are the same on every device and nothing waits for the device.
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.data.policies import auto_augment, rand_augment
from cilbench.data.transfer import on_device
from cilbench.protocols.augmentation import Distortions


def augmented(images: Tensor, how: Distortions, rng: np.random.Generator) -> Tensor:
    """N x 3 x side x side bytes in, which may be overwritten, and the same out."""
    count, side = len(images), images.shape[-1]

    sent = partial(on_device, device=images.device)
    if how.shift:
        images = shifted(images, how.shift, sent(rng.integers(2 * how.shift + 1, size=(2, count))))
    images = images.contiguous()
    if how.flip:
        rows = sent(np.flatnonzero(rng.random(count) < 0.5))
        images.index_copy_(0, rows, images.index_select(0, rows).flip(3))
    if how.brightness:
        factors = rng.uniform(1 - how.brightness, 1 + how.brightness, count).astype(np.float32)
        images = brightened(images, sent(factors))
    if how.policy:
        policy = rand_augment() if how.policy == "fixmatch" else auto_augment(how.policy)
        policy.apply(images, policy.draw(count, rng))
    if how.hole:
        cut_out(images, how.hole, sent(rng.integers(side, size=(2, count))), how.hole_fill)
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
