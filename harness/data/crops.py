"""Large images of any shape, cut to the network's square input."""

import numpy as np
import torch
import torchvision.transforms.v2.functional as TF
from torch import Tensor
from torchvision.transforms import InterpolationMode

from cilbench.protocols.protocol import CROP_RATIOS, Protocol

_ATTEMPTS = 10


def random_boxes(shapes: np.ndarray, smallest: float, rng: np.random.Generator) -> np.ndarray:
    """(top, left, height, width) for each (height, width), distributed like torchvision's `RandomResizedCrop`."""
    count = len(shapes)
    areas = shapes.prod(1)[:, None] * rng.uniform(smallest, 1, (count, _ATTEMPTS))
    ratios = np.exp(rng.uniform(np.log(CROP_RATIOS[0]), np.log(CROP_RATIOS[1]), (count, _ATTEMPTS)))
    tried = np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2)).round().astype(int)
    fits = ((tried > 0) & (tried <= shapes[:, None])).all(2)
    found = fits.any(1, keepdims=True)
    # With no fitting attempt: the largest central box of an allowed ratio.
    largest = np.minimum(shapes, (shapes[:, ::-1] * CROP_RATIOS[1]).round().astype(int))
    sizes = np.where(found, tried[np.arange(count), fits.argmax(1)], largest)
    corners = np.where(found, rng.integers(shapes - sizes + 1), (shapes - sizes) // 2)
    return np.concatenate([corners, sizes], axis=1)


def training_crop(image: np.ndarray, box: np.ndarray, side: int) -> Tensor:
    top, left, height, width = box
    return TF.resize(_channels_last(image[top : top + height, left : left + width]), [side, side])


def central_crop(image: np.ndarray, protocol: Protocol) -> Tensor:
    """The short side to 256 and the central 224, unless a pre-trained backbone has its own way."""
    interpolation, share = protocol.facts.test_interpolation, 224 / 256
    if protocol.pretrained:
        interpolation, share = protocol.pretrained.interpolation, protocol.pretrained.test_crop
    resized = TF.resize(_channels_last(image), [int(protocol.input_side / share)], InterpolationMode(interpolation))
    return TF.center_crop(resized, [protocol.input_side, protocol.input_side])


def _channels_last(image: np.ndarray) -> Tensor:
    return torch.from_numpy(image.copy()).permute(2, 0, 1)
