"""Large images kept on the device, and cropped there many at a time."""

import numpy as np
import torch
from torch import Tensor

from cilbench.data.store import Images
from cilbench.data.transfer import on_device

_WINDOW_PIXELS = 2**26
"""Of the boxes that are resized together, each padded to the largest."""


class ResidentImages:
    """Some rows of a split, end to end in one tensor of bytes."""

    def __init__(self, images: Images, rows: np.ndarray, device: torch.device) -> None:
        self.rows = np.unique(rows)
        self.shapes = images.shapes[self.rows]
        self.starts = np.concatenate([[0], np.cumsum(3 * self.shapes.prod(1))])
        # With room for a window as wide as the widest image to begin at the last pixel.
        self.pixels = torch.zeros(self.starts[-1] + 3 * self.shapes[:, 1].max(), dtype=torch.uint8, device=device)
        for row, part in zip(self.rows, self.pixels.tensor_split(self.starts[1:].tolist()), strict=False):
            part.copy_(torch.tensor(images[row]).flatten())

    def holds(self, rows: np.ndarray) -> bool:
        return bool(np.isin(rows, self.rows).all())

    def crops(self, rows: np.ndarray, boxes: np.ndarray, side: int) -> Tensor:
        """Each row's (top, left, height, width), resized as `training_crop` does: N x 3 x side x side bytes."""
        places = np.searchsorted(self.rows, rows)
        together = max(1, _WINDOW_PIXELS // np.maximum(boxes[:, 2:].max(0), side).prod())
        parts = [slice(start, start + together) for start in range(0, len(rows), together)]
        return torch.cat([self._resized(places[part], boxes[part], side) for part in parts])

    def _resized(self, places: np.ndarray, boxes: np.ndarray, side: int) -> Tensor:
        top, left, heights, widths = boxes.T[:, :, None]
        height, width, device = int(heights.max()), int(widths.max()), self.pixels.device
        # What a window holds beyond its own box gets no weight.
        lines = top + np.minimum(np.arange(height), heights - 1)
        starts = self.starts[places, None] + 3 * (lines * self.shapes[places, 1:] + left)
        windows = self.pixels.unfold(0, 3 * width, 1)[on_device(starts, device)].float()
        sizes = on_device(boxes[:, 2:].astype(np.float32), device)
        down, across = _bilinear_weights(sizes.view(-1, 2, 1, 1), side, max(height, width)).unbind(1)
        short = (down[:, :, :height] @ windows).unflatten(2, (width, 3))
        return torch.einsum("nyvc,nxv->ncyx", short, across[:, :, :width]).round_().to(torch.uint8)


def _bilinear_weights(sizes: Tensor, side: int, longest: int) -> Tensor:
    """... x side x longest: each output's share of each input. The triangle widens when shrinking, against aliasing."""
    scale = sizes / side
    middles = torch.arange(0.5, max(side, longest), device=sizes.device)
    inputs, outputs = middles[:longest], scale * middles[:side, None]
    radius = scale.clamp(min=1)
    weights = (radius - (inputs - outputs).abs_()).clamp_(min=0).mul_(inputs < sizes)
    return weights.div_(weights.sum(-1, keepdim=True))
