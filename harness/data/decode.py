"""Image files to RGB bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cilbench.protocols.errors import UsageError
from cilbench.protocols.limits import MAX_PIXELS_PER_IMAGE, check_limit


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            check_limit(image.width * image.height, MAX_PIXELS_PER_IMAGE, "pixels")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the image {path}: {error}") from None


def upright_size(path: Path) -> tuple[int, int]:
    """Height and width as the image is meant to be seen."""
    with _opened(path) as image:
        turned = image.width != image.height and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return image.size if turned else (image.height, image.width)


def decode(source: Path | Image.Image | np.ndarray, square: int | None, short_side: int | None) -> np.ndarray:
    """H x W x 3 bytes, resized to a square of side `square` or else shrunk to at most `short_side`."""
    if isinstance(source, Path):
        with _opened(source) as stored:
            image = _rgb(stored)
    else:
        image = _rgb(source if isinstance(source, Image.Image) else Image.fromarray(source))
    size = (square, square) if square else image.size
    if short_side and min(size) > short_side:
        size = (round(size[0] * short_side / min(size)), round(size[1] * short_side / min(size)))
    return np.asarray(image if size == image.size else image.resize(size, Image.Resampling.BICUBIC))


def _rgb(stored: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit values instead of scaling them
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    return image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")
