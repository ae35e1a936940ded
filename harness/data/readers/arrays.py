"""Readers for data that comes as arrays: `.npz` files and scikit-learn's digits."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np

from cilbench.data.decode import OVERSHOOT
from cilbench.data.readers.labels import as_classes, named
from cilbench.data.readers.reading import SCORED, Reading, files_in, is_about_splits, role_of
from cilbench.data.source import Labelled, Source
from cilbench.protocols.errors import UsageError

_KINDS = {"images": {"x", "images", "image", "imgs", "data"}, "labels": {"y", "labels", "label", "targets", "target"}}
_NAMES = ("class_names", "classes", "label_names")
_VALUES_AT_ONCE = 2**22
_LEAST_TOP = 32
"""Brightest values between 1 and this fit no usual range."""


def read_digits() -> Source:
    from sklearn.datasets import load_digits  # slow to import, and only this dataset needs it

    digits = load_digits()
    images = _as_bytes(digits.images / 16)
    is_test = np.arange(len(images)) % 5 == 0
    train, test = ((images[rows], digits.target[rows].tolist()) for rows in (~is_test, is_test))
    return Source.of(train, test, "every fifth image held out")


def npz_files(root: Path) -> Iterator[Reading]:
    """Those that hold images for training and for testing."""
    for path in files_in(root, ".npz"):
        with suppress(UsageError), _opened(path) as archive:
            splits = _keys(archive.files)
            if "train" in splits and len(splits) > 1 and _dimensions(archive, splits["train"]["images"]) > 2:
                yield npz_file(path)


def _dimensions(archive: Any, key: str) -> int:
    with archive.zip.open(f"{key}.npy") as member:
        np.lib.format.read_magic(member)
        return len(np.lib.format.read_array_header_1_0(member)[0])


def npz_file(path: Path) -> Reading:
    return Reading("arrays in an .npz file", path, partial(_read, path))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with np.load(path) as archive:
            yield archive
    except UsageError:
        raise
    except (OSError, ValueError, TypeError, EOFError, BadZipFile, ZlibError, MemoryError) as error:
        raise UsageError(f"cannot read {path} as an .npz file of numbers and strings: {error}") from None


def _keys(names: list[str]) -> dict[str | None, dict[str, str]]:
    """For each split that has both, the names of its images and labels: `x_train`, `train_images`, or just `x`."""
    splits: dict[str | None, dict[str, str]] = {}
    for name in names:
        rest = [
            word
            for word in re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
            if not role_of(word)
        ]
        for kind, spellings in _KINDS.items():
            if len(rest) == 1 and rest[0] in spellings:
                splits.setdefault(role_of(name), {})[kind] = name
    return {role: own for role, own in splits.items() if len(own) == len(_KINDS)}


def _read(path: Path) -> Source:
    with _opened(path) as archive:
        keys = _keys(archive.files)
        scored = next((role for role in SCORED if role in keys), None)
        roles: list[str | None] = ["train" if "train" in keys else None, scored] if scored else [None]
        for key in filter(is_about_splits, [] if scored else archive.files):
            raise UsageError(f"{path} gives its split in '{key}'; save it as x_train, y_train, x_test and y_test")
        if roles[0] not in keys:
            holds = ", ".join(archive.files) or "nothing"
            raise UsageError(f"{path} needs x_train, y_train, x_test and y_test, or just x and y; it holds {holds}")
        images = [_images(archive[keys[role]["images"]], f"{path}: {keys[role]['images']}") for role in roles]
        labels = [
            _labels(archive, keys[role]["labels"], len(own), path) for role, own in zip(roles, images, strict=True)
        ]
        names = next((archive[key] for key in archive.files if key.lower() in _NAMES), None)
    texts = [label for own in labels for label in own]
    classes = as_classes(texts, lambda row: f"{path}, label number {row}")
    train: Labelled = images[0], classes[: len(images[0])]
    source = Source.of(train, (images[1], classes[len(images[0]) :]) if scored else None)
    if names is None:
        return source
    return source.renamed(named(source.class_names, _texts(names), str(path)))


def _labels(archive: Any, key: str, count: int, path: Path) -> list[str]:
    labels = archive[key]
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.size != count or labels.ndim > 2:
        raise UsageError(f"{path}: {key} has shape {labels.shape}, not one label for each of {count} images")
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise UsageError(f"{path}: {key} holds labels that are not whole numbers")
    return _texts(labels if labels.dtype.kind in "SU" else labels.astype(int))


def _texts(values: np.ndarray) -> list[str]:
    return [
        each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in values.flatten().tolist()
    ]


def _images(array: np.ndarray, place: str) -> np.ndarray:
    try:
        return _as_bytes(array)
    except ValueError as error:
        raise UsageError(f"{place} {error}") from None


def _as_bytes(images: np.ndarray) -> np.ndarray:
    """Grey or colour images, channels first or last, as N x H x W x 1, 3 or 4 bytes."""
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[3] not in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4) or images.dtype.kind not in "buif" or not images.size:
        raise ValueError(f"must hold numbers shaped N x H x W or N x H x W x 3, not {images.dtype} {images.shape}")
    scale = 255 / _white(images)
    if images.dtype == np.uint8 and scale == 1:
        return images
    scaled, together = np.empty(images.shape, np.uint8), max(1, _VALUES_AT_ONCE // images[0].size)
    for start in range(0, len(images), together):
        scaled[start : start + together] = np.rint(images[start : start + together] * np.float32(scale)).clip(0, 255)
    return scaled


def _white(images: np.ndarray) -> int:
    """The value that stands for full brightness."""
    tops = images.max(axis=(1, 2, 3)).astype(float)
    low, top, slack = float(images.min()), tops.max(), OVERSHOOT * (images.dtype.kind == "f")
    white = 1 if top <= 1 + slack else 65535 if images.dtype == np.uint16 and top > 255 else 255
    found = f"runs from {low:g} to {top:g}"
    if not -slack * white <= low <= top <= (1 + slack) * white:
        raise ValueError(f"{found}; give raw pixels, 0 to 255 or 0 to 1")
    has_both_scales = slack and np.mean((tops > 0) & (tops <= 1 + slack)) > 0.01
    if white == 255 and (top <= _LEAST_TOP or has_both_scales):
        raise ValueError(f"{found}, so its scale is ambiguous; give all its pixels from 0 to 255, or all from 0 to 1")
    return white
