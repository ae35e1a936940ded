"""Images decoded once into a file of bytes that every later run maps into memory.

Where that file would be too large, the store keeps only an index, and images are decoded as they are read.
"""

import hashlib
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from cilbench.data.decode import decode
from cilbench.data.sizes import decoded_bytes
from cilbench.data.source import Encoded, Source, Split
from cilbench.files import cache_folder, filling, replacing
from cilbench.protocols.errors import Failure
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.values import digest

log = logging.getLogger(__name__)

GB = 10**9
_IMAGES_IN_FLIGHT = 64
_ALWAYS_CHECKED_BYTES = 2**30
"""A larger file is read through only if something has touched it since it was last found whole."""
_SHARE_OF_FREE_SPACE = 0.9


@dataclass
class Images:
    """One split. Images of any size lie end to end in `pixels`, unless there is a `read`."""

    pixels: np.ndarray
    shapes: np.ndarray
    labels: np.ndarray
    fingerprint: str = ""
    """A hash of the decoded pixels and the labels: equal data in any layout has an equal one."""
    marks: np.ndarray | None = None
    """A checksum of each image."""
    brightest: np.ndarray | None = None
    read: Callable[[int], np.ndarray] | None = None

    def __post_init__(self) -> None:
        self._offsets = np.concatenate([[0], np.cumsum(3 * self.shapes.prod(1))])

    def __getitem__(self, index: int) -> np.ndarray:
        if self.read:
            return self.read(index)
        return self.pixels[self._offsets[index] : self._offsets[index + 1]].reshape(*self.shapes[index], 3)

    def stacked(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """N x H x W x 3, for images of one size."""
        if self.read:
            return np.stack([self.read(row) for row in np.arange(len(self.labels))[rows]])
        return self.pixels.reshape(len(self.labels), *self.shapes[0], 3)[rows]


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


def build_store(source: Source, protocol: Protocol, decoder: str, most_bytes: float = 20 * GB) -> Path:
    """The folder of the source's cache, made unless it holds these very files. `decoder` is a hash of this code."""
    size = (protocol.side if protocol.has_small_images else None), protocol.cache_side
    whole = cache_folder("images") / digest(decoder, source.stamp, size)[:24]
    index_only = whole.with_name(f"{whole.name}-index")
    # An array has no file to be read from later, and its size is that of the memory that already holds it.
    is_decoded = source.train.is_array or (whole / "test.npz").is_file() or _has_room(source, size, most_bytes)
    folder = whole if is_decoded else index_only
    for name, split in (("train", source.train), ("test", source.test)):
        if _is_whole(folder, name):
            continue
        with filling(folder):
            if not _is_whole(folder, name):  # another command may have had the lock for just this
                if (folder / f"{name}.npz").exists():
                    log.warning("the cached images in %s are damaged, and are decoded again", folder)
                _write_split(folder, name, split, size, is_decoded)
    return folder


def _has_room(source: Source, size: tuple[int | None, int | None], most_bytes: float) -> bool:
    folder, needed = cache_folder("images"), decoded_bytes(source, *size)
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    room = min(most_bytes, _SHARE_OF_FREE_SPACE * free)
    if needed > room:
        limit = "--cache-gb allows" if room == most_bytes else "the cache's disk has room for"
        log.info(
            "decoded, the images take %.3g GB and %s %.3g: they are decoded as they are read",
            needed / GB,
            limit,
            room / GB,
        )
    return needed <= room


def _is_whole(folder: Path, name: str) -> bool:
    index, content = folder / f"{name}.npz", folder / f"{name}.bytes"
    try:
        with np.load(index) as stored:
            checksum = int(dict(stored)["checksum"])
        mapped = _mapped(content)
    except Exception:  # missing or damaged in any way: it is only a cache
        return False
    if mapped.nbytes <= _ALWAYS_CHECKED_BYTES:
        return zlib.crc32(mapped.data) == checksum
    if content.stat().st_ctime_ns > index.stat().st_mtime_ns:
        if zlib.crc32(mapped.data) != checksum:
            return False
        with suppress(OSError):
            index.touch()
    return True


def _mapped(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, mode="r"))


def _open_split(folder: Path, name: str) -> Images:
    with np.load(folder / f"{name}.npz") as stored:
        index, content = dict(stored), _mapped(folder / f"{name}.bytes")
    read = partial(_read, index, content) if "ends" in index else None
    return Images(
        content, index["shapes"], index["labels"], str(index["hash"]), index["marks"], index["brightest"], read
    )


def _read(index: dict[str, Any], content: np.ndarray, row: int) -> np.ndarray:
    entry = content[index["ends"][row] : index["ends"][row + 1]].tobytes()
    stored = Path(os.fsdecode(entry)) if index["are_paths"] else Encoded(f"number {row}", entry)
    image = decode(stored, *(int(side) or None for side in index["size"]))
    if _mark(image.tobytes()) != index["marks"][row]:
        raise Failure(
            f"the image {stored if isinstance(stored, Path) else stored.name} has changed since the command began"
        )
    return image


def _mark(pixels: bytes) -> int:
    return zlib.crc32(pixels) << 32 | zlib.adler32(pixels)


def _write_split(folder: Path, name: str, split: Split, size: tuple[int | None, int | None], is_decoded: bool) -> None:
    """Its .bytes file holds the pixels, or else each image's path or encoded content."""
    for leftover in folder.glob("*.partial"):
        leftover.unlink()
    content, checksum, images = hashlib.sha256(split.labels.tobytes()), 0, split.images
    shapes, marks, brightest, ends = [], [], [], [0]
    with replacing(folder / f"{name}.bytes") as file:
        for stored, image in zip(images, _decoded(split, *size), strict=True):
            content.update(entry := image.tobytes())
            shapes.append(image.shape[:2])
            marks.append(_mark(entry))
            brightest.append(image.max())
            if not is_decoded and not isinstance(stored, np.ndarray):
                entry = stored.content if isinstance(stored, Encoded) else os.fsencode(stored.absolute())
            checksum = zlib.crc32(entry, checksum)
            ends.append(ends[-1] + file.write(entry))
    index: dict[str, Any] = {"shapes": np.array(shapes), "labels": split.labels, "checksum": checksum}
    index |= {"hash": digest(content.hexdigest(), shapes), "marks": np.array(marks, np.uint64), "brightest": brightest}
    if not is_decoded:
        index |= {"ends": ends, "are_paths": isinstance(images[0], Path), "size": [side or 0 for side in size]}
    with replacing(folder / f"{name}.npz") as file:
        np.savez(file, **index)


def _decoded(split: Split, square: int | None, short_side: int | None) -> Iterator[np.ndarray]:
    one, images = partial(decode, square=square, short_side=short_side), split.images
    if not split.is_array:
        log.info("decoding %s images, once", f"{len(split):,}")
    if square:  # tiny files are bound by the interpreter, and threads only add to that
        yield from map(one, images)
        return
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(split), _IMAGES_IN_FLIGHT):
            yield from pool.map(one, images[start : start + _IMAGES_IN_FLIGHT])
