"""Images decoded once into a file of bytes that every later run maps into memory."""

import hashlib
import logging
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from cilbench.data.decode import decode, upright_size
from cilbench.data.source import Source, Split
from cilbench.files import cache_folder, filling, replacing, write_text
from cilbench.protocols.datasets import LARGE_SIDE, SMALL_SIDE
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.values import digest

log = logging.getLogger(__name__)

_IMAGES_IN_FLIGHT = 64
_ALWAYS_CHECKED_BYTES = 2**30
"""A larger file is read through only if something has touched it since it was last found whole."""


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


def build_store(source: Source, protocol: Protocol, decoder: str) -> Path:
    """The folder of the source's cache, made unless it holds these very files. `decoder` is a hash of this code."""
    square = protocol.side if protocol.has_small_images else None
    folder = cache_folder("images") / digest(decoder, source.stamp, square, protocol.cache_side)[:24]
    for name, split in (("train", source.train), ("test", source.test)):
        if _is_whole(folder, name):
            continue
        with filling(folder):
            if not _is_whole(folder, name):  # another command may have had the lock for just this
                if (folder / f"{name}.npz").exists():
                    log.warning("the cached images in %s are damaged, and are decoded again", folder)
                _write_split(folder, name, split, square, protocol.cache_side)
    return folder


def natural_side(source: Source) -> int:
    """The images' own side if they are small and of one size, else the usual one for large images."""
    note = cache_folder("images") / f"{source.train.stamp()[:24]}.side" if source.train.is_files else None
    if note:
        with suppress(OSError, ValueError):
            return int(note.read_text())
    sizes = map(upright_size, source.train.images) if note else iter([source.train.images.shape[1:3]])
    first = next(sizes)
    side = max(first) if max(first) <= SMALL_SIDE and all(size == first for size in sizes) else LARGE_SIDE
    if note:
        with suppress(OSError):  # it only saves time
            write_text(note, str(side))
    return side


def _is_whole(folder: Path, name: str) -> bool:
    index, pixels = folder / f"{name}.npz", folder / f"{name}.bytes"
    try:
        images = _open_split(folder, name)
        with np.load(index) as stored:
            checksum = int(stored["checksum"])
    except Exception:  # missing or damaged in any way: it is only a cache
        return False
    if images.pixels.nbytes <= _ALWAYS_CHECKED_BYTES:
        return zlib.crc32(images.pixels.data) == checksum
    if pixels.stat().st_ctime_ns > index.stat().st_mtime_ns:
        if zlib.crc32(images.pixels.data) != checksum:
            return False
        with suppress(OSError):
            index.touch()
    return True


def _open_split(folder: Path, name: str) -> Images:
    with np.load(folder / f"{name}.npz") as index:
        pixels = np.asarray(np.memmap(folder / f"{name}.bytes", np.uint8, mode="r"))
        return Images(pixels, index["shapes"], index["labels"], str(index["hash"]))


def _write_split(folder: Path, name: str, split: Split, square: int | None, short_side: int | None) -> None:
    for leftover in folder.glob("*.partial"):
        leftover.unlink()
    content, checksum, shapes = hashlib.sha256(split.labels.tobytes()), 0, []
    with replacing(folder / f"{name}.bytes") as file:
        for image in _decoded(split, square, short_side):
            pixels = image.tobytes()
            file.write(pixels)
            content.update(pixels)
            checksum = zlib.crc32(pixels, checksum)
            shapes.append(image.shape[:2])
    with replacing(folder / f"{name}.npz") as file:
        fingerprint = digest(content.hexdigest(), shapes)
        np.savez(file, shapes=np.array(shapes), labels=split.labels, hash=fingerprint, checksum=checksum)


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
