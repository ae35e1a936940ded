"""Images decoded once into a file of bytes that every later run maps into memory."""

import hashlib
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock

from cilbench.data.decode import decode, upright_size
from cilbench.data.source import Source, Split
from cilbench.files import cache_folder, replacing, write_text
from cilbench.protocols.datasets import LARGE_SIDE, SMALL_SIDE
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.values import digest

log = logging.getLogger(__name__)

_LAYOUT = 1
"""Part of every cache's name: raise it when decoding or the files change."""
_IMAGES_IN_FLIGHT = 64


@dataclass
class Images:
    """One split. Images of any size lie end to end in `pixels`."""

    pixels: np.ndarray
    shapes: np.ndarray
    labels: np.ndarray
    fingerprint: str = ""
    """A hash of the decoded pixels and the labels: equal data in any layout has an equal one."""

    def __post_init__(self) -> None:
        self._offsets = np.concatenate([[0], np.cumsum(3 * self.shapes.prod(1))])

    def __getitem__(self, index: int) -> np.ndarray:
        return self.pixels[self._offsets[index] : self._offsets[index + 1]].reshape(*self.shapes[index], 3)

    def stacked(self) -> np.ndarray:
        """N x H x W x 3, for images of one size."""
        return self.pixels.reshape(len(self.labels), *self.shapes[0], 3)


@dataclass(frozen=True)
class Store:
    train: Images
    test: Images

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(_open_split(folder, "train"), _open_split(folder, "test"))

    @property
    def fingerprint(self) -> str:
        return digest(self.train.fingerprint, self.test.fingerprint)[:16]


def build_store(source: Source, protocol: Protocol) -> Path:
    """The folder of the source's cache, which is made unless these very files are already in it."""
    square = protocol.side if protocol.has_small_images else None
    folder = cache_folder("images") / digest(_LAYOUT, source.stamp, square, protocol.cache_side)[:24]
    with FileLock(f"{folder}.lock"):
        for name, split in (("train", source.train), ("test", source.test)):
            if not _is_whole(folder, name):
                _write_split(folder, name, split, square, protocol.cache_side)
    return folder


def natural_side(source: Source) -> int:
    """The images' own side if they are small and of one size, else the usual one for large images."""
    note = cache_folder("images") / f"{source.train.stamp()[:24]}.side" if source.train.is_files else None
    if note and note.is_file():
        return int(note.read_text())
    sizes = map(upright_size, source.train.images) if note else iter([source.train.images.shape[1:3]])
    first = next(sizes)
    side = max(first) if max(first) <= SMALL_SIDE and all(size == first for size in sizes) else LARGE_SIDE
    if note:
        write_text(note, str(side))
    return side


def _is_whole(folder: Path, name: str) -> bool:
    try:
        images = _open_split(folder, name)
    except Exception:  # missing or damaged in any way: it is only a cache
        return False
    return len(images.pixels) == 3 * images.shapes.prod(1).sum()


def _open_split(folder: Path, name: str) -> Images:
    with np.load(folder / f"{name}.npz") as index:
        pixels = np.asarray(np.memmap(folder / f"{name}.bytes", np.uint8, mode="r"))
        return Images(pixels, index["shapes"], index["labels"], str(index["hash"]))


def _write_split(folder: Path, name: str, split: Split, square: int | None, short_side: int | None) -> None:
    for leftover in folder.glob("*.partial"):
        leftover.unlink()
    content, shapes = hashlib.sha256(split.labels.tobytes()), []
    with replacing(folder / f"{name}.bytes") as file:
        for image in _decoded(split, square, short_side):
            pixels = image.tobytes()
            file.write(pixels)
            content.update(pixels)
            shapes.append(image.shape[:2])
    with replacing(folder / f"{name}.npz") as file:
        np.savez(file, shapes=np.array(shapes), labels=split.labels, hash=digest(content.hexdigest(), shapes))


def _decoded(split: Split, square: int | None, short_side: int | None) -> Iterator[np.ndarray]:
    one = partial(decode, square=square, short_side=short_side)
    if split.images.shape[1:3] == (square, square):
        yield from split.images
        return
    log.info("decoding %s images, once", f"{len(split):,}")
    if square:  # tiny files are bound by the interpreter, and threads only add to that
        yield from map(one, split.images)
        return
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(split), _IMAGES_IN_FLIGHT):
            yield from pool.map(one, split.images[start : start + _IMAGES_IN_FLIGHT])
