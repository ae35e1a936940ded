"""A dataset as it was found: labelled images in one canonical order, not yet decoded."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from cilbench.protocols.errors import UsageError
from cilbench.protocols.limits import MAX_CLASSES, check_limit
from cilbench.protocols.values import digest

FIXED_SPLIT = "fixed stratified 80/20 split"


class Encoded(NamedTuple):
    """An image file's content, from inside another file."""

    name: str
    content: bytes


Stored = Path | Encoded | np.ndarray
"""An image before decoding. An array is H x W x 1, 3 or 4 bytes."""
Labelled = tuple[np.ndarray, Sequence[Any]]
"""An array of images or a list of `Stored` objects, and the class of each."""


@dataclass(frozen=True)
class Split:
    everything: np.ndarray
    rows: np.ndarray
    """Which of `everything` it holds, so that sorting and splitting copy no pixels."""
    labels: np.ndarray

    @property
    def is_array(self) -> bool:
        return self.everything.dtype != object

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, positions: np.ndarray) -> "Split":
        return Split(self.everything, self.rows[positions], self.labels[positions])

    @property
    def images(self) -> list[Stored]:
        return [self.everything[row] for row in self.rows]

    def name_of(self, position: int) -> str:
        image = self.everything[self.rows[position]]
        return (
            f"row {self.rows[position]}" if self.is_array else str(image.name if isinstance(image, Encoded) else image)
        )

    def stamp(self) -> str:
        """Changes whenever the images do, and is cheap next to decoding them."""
        stamp = hashlib.sha256(self.labels.tobytes() + repr(self.everything.shape[1:]).encode())
        for image in self.images:
            if not isinstance(image, Path):
                stamp.update(image.content if isinstance(image, Encoded) else image.tobytes())
                continue
            try:
                stat = image.stat()
            except OSError as error:
                raise UsageError(f"cannot read the image {image}: {error.strerror}") from None
            stamp.update(repr((str(image.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
        return stamp.hexdigest()


@dataclass(frozen=True)
class Source:
    class_names: list[str]
    train: Split
    test: Split
    split: str
    """How the training and test images were told apart."""
    layout: str = ""

    @classmethod
    def of(cls, train: Labelled, test: Labelled | None = None, split: str = "its own split") -> Self:
        """Number the classes in sorted order. Without `test`, a fifth of the images is held out."""
        classes = sorted(set(train[1]))
        check_limit(len(classes), MAX_CLASSES, "classes")
        if not classes:
            raise UsageError("the data holds no training images")
        names = [str(name) for name in classes]
        if test is None:
            return cls(names, *_hold_out(_numbered(train, classes), names), FIXED_SPLIT)
        if unmatched := [(lacks, odd) for lacks, odd in _unmatched(set(classes), set(test[1])).items() if odd]:
            problems = ", and ".join(f"no {lacks} images of {some(odd)}" for lacks, odd in unmatched)
            raise UsageError(f"the splits hold different classes: {problems}")
        return cls(names, _numbered(train, classes), _numbered(test, classes), split)

    @cached_property
    def stamp(self) -> str:
        return digest(self.train.stamp(), self.test.stamp())

    @property
    def class_sizes(self) -> list[int]:
        return np.bincount(self.train.labels).tolist()

    def renamed(self, class_names: Iterable[str]) -> Self:
        return replace(self, class_names=list(class_names))

    def only(self, labels: Iterable[int]) -> Self:
        """Those classes, in the order that they have here, and with the split that they have here."""
        kept = np.array(sorted(labels))
        train, test = (split[np.isin(split.labels, kept)] for split in (self.train, self.test))
        train, test = (replace(split, labels=np.searchsorted(kept, split.labels)) for split in (train, test))
        return replace(self, class_names=[self.class_names[label] for label in kept], train=train, test=test)

    def for_validation(self) -> Self:
        """A fifth of the training images stands in for the test images, which are left out altogether."""
        train, validation = _hold_out(self.train, self.class_names)
        return replace(self, train=train, test=validation)


def objects(images: Sequence[Path | Encoded]) -> np.ndarray:
    return np.fromiter(images, object, len(images))


def files(paths: Sequence[Path], classes: Sequence[Any]) -> Labelled:
    """In the order of their names, however a file system or a list happened to give them."""
    keys = [os.path.splitext(normal(str(path))) for path in paths]  # noqa: PTH122  Far quicker than pathlib.
    order = sorted(range(len(paths)), key=lambda row: (keys[row][0], keys[row][1].lower()))
    return objects([paths[row] for row in order]), [classes[row] for row in order]


def normal(name: str) -> str:
    """macOS spells accents differently from other systems."""
    return unicodedata.normalize("NFC", name)


def some(names: Iterable[Any]) -> str:
    quoted = [f"'{name}'" for name in sorted(names, key=str)]
    return ", ".join(quoted[:3]) + (f" and {len(quoted) - 3} more" if len(quoted) > 3 else "")


def _unmatched(train: set[Any], test: set[Any]) -> dict[str, set[Any]]:
    return {"test": train - test, "training": test - train}


def _numbered(labelled: Labelled, classes: Sequence[Any]) -> Split:
    number = {name: label for label, name in enumerate(classes)}
    labels = np.array([number[name] for name in labelled[1]], dtype=np.int64)
    return Split(labelled[0], np.arange(len(labels)), labels)[np.argsort(labels, kind="stable")]


def _hold_out(images: Split, class_names: Sequence[str]) -> tuple[Split, Split]:
    """Keep floor(0.8 N) images, stratified by class. Hashes pick them, so no seed or library version can matter."""
    sizes = np.bincount(images.labels)
    if (sizes < 2).any():
        single = [class_names[label] for label in np.flatnonzero(sizes < 2).tolist()]
        raise UsageError(f"cannot hold images out of a class with only one: {some(single)}")
    kept, remainders = np.divmod(4 * sizes, 5)
    can_grow = [label for label in np.argsort(-remainders, kind="stable") if kept[label] + 1 < sizes[label]]
    kept[can_grow[: 4 * len(images) // 5 - kept.sum()]] += 1
    is_kept = np.zeros(len(images), dtype=bool)
    for label, start in enumerate(np.cumsum(sizes) - sizes):
        hashes = [hashlib.sha256(f"{label}/{rank}".encode()).hexdigest() for rank in range(sizes[label])]
        is_kept[start + np.argsort(hashes)[: kept[label]]] = True
    return images[is_kept], images[~is_kept]
