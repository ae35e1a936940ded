"""Stored images to RGB bytes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cilbench.data.source import Encoded, Stored
from cilbench.protocols.errors import UsageError
from cilbench.protocols.limits import MAX_PIXELS_PER_IMAGE, check_limit

OVERSHOOT = 0.05
"""The share of their range by which resized floats may leave it."""


@contextmanager
def _opened(stored: Stored | Image.Image) -> Iterator[Image.Image]:
    if isinstance(stored, np.ndarray | Image.Image):
        yield (
            stored
            if isinstance(stored, Image.Image)
            else Image.fromarray(stored[..., 0] if stored.shape[2:] == (1,) else stored)
        )
        return
    try:
        with Image.open(io.BytesIO(stored.content) if isinstance(stored, Encoded) else stored) as image:
            check_limit(image.width * image.height, MAX_PIXELS_PER_IMAGE, "pixels")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(
            f"cannot read the image {stored.name if isinstance(stored, Encoded) else stored}: {error}"
        ) from None


def upright_size(stored: Stored) -> tuple[int, int]:
    """Height and width as the image is meant to be seen."""
    if isinstance(stored, np.ndarray):
        return stored.shape[0], stored.shape[1]
    with _opened(stored) as image:
        turned = image.width != image.height and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return image.size if turned else (image.height, image.width)


def decoded_size(size: tuple[int, int], square: int | None, short_side: int | None) -> tuple[int, int]:
    """A square of side `square`, or else shrunk to at most `short_side`."""
    size = (square, square) if square else size
    if short_side and min(size) > short_side:
        return round(size[0] * short_side / min(size)), round(size[1] * short_side / min(size))
    return size


def decode(stored: Stored | Image.Image, square: int | None, short_side: int | None) -> np.ndarray:
    """H x W x 3 bytes."""
    if isinstance(stored, np.ndarray) and stored.shape == (square, square, 3):
        return stored
    with _opened(stored) as opened:
        image = _rgb(opened)
    size = decoded_size(image.size, square, short_side)
    return np.asarray(image if size == image.size else image.resize(size, Image.Resampling.BICUBIC))


def _rgb(stored: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip such values instead of scaling them
        values = np.asarray(image)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 + OVERSHOOT else 255
        if not -OVERSHOOT * white <= values.min() <= values.max() <= (1 + OVERSHOOT) * white:
            raise ValueError(f"its values run from {values.min():g} to {values.max():g}, not from 0 to {white}")
        image = Image.fromarray(np.rint(values / (white / 255)).clip(0, 255).astype(np.uint8))
    return _flattened(image.convert("RGBA")) if image.has_transparency_data else image.convert("RGB")


def _flattened(image: Image.Image) -> Image.Image:
    """On white, or on black if what shows is mostly white. An alpha that is the same everywhere hides no picture."""
    alpha = np.asarray(image.getchannel("A"))
    if alpha.min() == alpha.max():
        return image.convert("RGB")
    is_light = np.median(np.asarray(image.convert("L"))[alpha > alpha.max() // 2]) > 200
    image.putalpha(Image.fromarray(np.rint(alpha * (255 / alpha.max())).astype(np.uint8)))  # a mask may be 0 and 1
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image).convert("RGB")
