"""A dataset as it was found: labelled images in one canonical order, not yet decoded."""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from cilbench.protocols.errors import UsageError
from cilbench.protocols.limits import MAX_CLASSES, check_limit
from cilbench.protocols.values import digest

Labelled = tuple[np.ndarray, Sequence[Any]]
"""Images (N x H x W x 3 bytes, or N paths) and the class of each."""

FIXED_SPLIT = "fixed stratified 80/20 split"


@dataclass(frozen=True)
class Split:
    images: np.ndarray
    labels: np.ndarray

    @property
    def is_files(self) -> bool:
        return self.images.ndim == 1

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray) -> "Split":
        return Split(self.images[rows], self.labels[rows])

    def stamp(self) -> str:
        """Changes whenever the images do, and is cheap next to decoding them."""
        stamp = hashlib.sha256(self.labels.tobytes())
        if not self.is_files:
            stamp.update(repr(self.images.shape).encode())
            stamp.update(np.ascontiguousarray(self.images).data)
            return stamp.hexdigest()
        for path in self.images:
            try:
                stat = path.stat()
            except OSError as error:
                raise UsageError(f"cannot read the image {path}: {error.strerror}") from None
            stamp.update(repr((str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
        return stamp.hexdigest()


@dataclass(frozen=True)
class Source:
    class_names: list[str]
    train: Split
    test: Split
    split: str
    """How the training and test images were told apart."""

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
        for odd, lacks in ((set(classes) - set(test[1]), "test"), (set(test[1]) - set(classes), "training")):
            if odd:
                raise UsageError(f"the splits hold different classes: no {lacks} images of {some(odd)}")
        return cls(names, _numbered(train, classes), _numbered(test, classes), split)

    @cached_property
    def stamp(self) -> str:
        return digest(self.train.stamp(), self.test.stamp())

    @property
    def class_sizes(self) -> list[int]:
        return np.bincount(self.train.labels).tolist()

    def renamed(self, class_names: Iterable[str]) -> Self:
        return replace(self, class_names=list(class_names))

    def for_validation(self) -> Self:
        """A fifth of the training images stands in for the test images, which are left out altogether."""
        train, validation = _hold_out(self.train, self.class_names)
        return replace(self, train=train, test=validation)


def files(paths: Sequence[Path], classes: Sequence[Any]) -> Labelled:
    """In the order of their names, however a file system or a list happened to give them."""
    keys = [normal(str(path.with_suffix(""))) for path in paths]
    order = sorted(range(len(paths)), key=lambda row: (keys[row], paths[row].suffix.lower()))
    return np.fromiter((paths[row] for row in order), object, len(paths)), [classes[row] for row in order]


def normal(name: str) -> str:
    """macOS spells accents differently from other systems."""
    return unicodedata.normalize("NFC", name)


def some(names: Iterable[Any]) -> str:
    quoted = [f"'{name}'" for name in sorted(names, key=str)]
    return ", ".join(quoted[:3]) + (f" and {len(quoted) - 3} more" if len(quoted) > 3 else "")


def _numbered(labelled: Labelled, classes: Sequence[Any]) -> Split:
    number = {name: label for label, name in enumerate(classes)}
    labels = np.array([number[name] for name in labelled[1]], dtype=np.int64)
    return Split(labelled[0], labels)[np.argsort(labels, kind="stable")]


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
