"""Readers for data that comes as arrays: `.npz` files, CIFAR's own batches and scikit-learn's digits."""

import pickle
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from cilbench.data.source import Labelled, Source
from cilbench.protocols.errors import UsageError

_CIFAR_LAYOUTS = {
    "cifar10": ("cifar-10-batches-py", "batches.meta", [f"data_batch_{n}" for n in range(1, 6)], "test_batch", ""),
    "cifar100": ("cifar-100-python", "meta", ["train"], "test", "fine_"),
}


def read_digits() -> Source:
    from sklearn.datasets import load_digits  # slow to import, and only this dataset needs it

    digits = load_digits()
    images = _as_bytes(digits.images / 16, scale=255)
    is_test = np.arange(len(images)) % 5 == 0
    train, test = ((images[rows], digits.target[rows].tolist()) for rows in (~is_test, is_test))
    return Source.of(train, test, "every fifth image held out")


def read_npz(path: Path) -> Source:
    try:
        with np.load(path) as archive:
            arrays = {name.lower(): archive[name] for name in archive.files}
    except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
        raise UsageError(f"cannot read {path} as an .npz file of numbers and strings: {error}") from None
    if missing := [name for name in ("x_train", "y_train", "x_test", "y_test") if name not in arrays]:
        raise UsageError(f"{path} lacks {', '.join(missing)}; it holds {', '.join(arrays) or 'nothing'}")

    def labelled(split: str) -> Labelled:
        images, labels = arrays[f"x_{split}"], arrays[f"y_{split}"]
        if labels.size != len(images) or labels.ndim > 2:
            raise UsageError(
                f"{path}: y_{split} has shape {labels.shape}, not one label for each of {len(images)} images"
            )
        if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
            raise UsageError(f"{path}: y_{split} holds labels that are not whole numbers")
        try:
            pixels = _as_bytes(images, scale)
        except ValueError as error:
            raise UsageError(f"{path}: x_{split} {error}") from None
        return pixels, labels.reshape(-1).astype(str if labels.dtype.kind in "SU" else int).tolist()

    # The training images alone decide the scale, so that both splits get the same one.
    scale = _scale_to_bytes(arrays["x_train"])
    source = Source.of(labelled("train"), labelled("test"))
    names = arrays.get("class_names", np.array([])).astype(str).reshape(-1).tolist()
    if all(label.isdecimal() and int(label) < len(names) for label in source.class_names):
        return source.renamed(names[int(label)] for label in source.class_names)
    return source


def find_cifar(root: Path, dataset: str) -> Path | None:
    folder, meta, *_ = _CIFAR_LAYOUTS[dataset]
    return next((tree for tree in (root, root / folder) if (tree / meta).is_file()), None)


def read_cifar(root: Path, dataset: str) -> Source:
    _, meta, train_files, test_file, prefix = _CIFAR_LAYOUTS[dataset]

    def labelled(names: list[str]) -> Labelled:
        batches = [_unpickle(root / name) for name in names]
        images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return images, [label for batch in batches for label in batch[f"{prefix}labels"]]

    source = Source.of(labelled(train_files), labelled([test_file]), "official split")
    names = _unpickle(root / meta)[f"{prefix}label_names"]
    return source.renamed(names[int(label)] for label in source.class_names)


def _scale_to_bytes(images: np.ndarray) -> float:
    if images.dtype.kind not in "buif" or not images.size:
        return 1
    top = images.max()
    return 255 if top <= 1 else 1 / 257 if images.dtype == np.uint16 and top > 255 else 1


def _as_bytes(images: np.ndarray, scale: float) -> np.ndarray:
    """Grey or colour images, channels first or last, as N x H x W x 3 bytes."""
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[3] not in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4) or images.dtype.kind not in "buif" or not images.size:
        raise ValueError(f"must hold numbers shaped N x H x W or N x H x W x 3, not {images.dtype} {images.shape}")
    if images.dtype != np.uint8 or scale != 1:
        scaled = np.rint(images * np.float32(scale))
        if not 0 <= scaled.min() <= scaled.max() <= 255:
            raise ValueError(f"runs from {images.min()} to {images.max()}; give raw pixels, 0 to 255 or 0 to 1")
        images = scaled.astype(np.uint8)
    return images.repeat(3, axis=3) if images.shape[3] == 1 else images[..., :3]


class _ArraysOnly(pickle.Unpickler):
    """CIFAR comes as pickles, and a pickle may name any function: allow those that rebuild an array."""

    def find_class(self, module: str, name: str) -> Any:
        arrays = module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if not arrays and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = _ArraysOnly(file, encoding="latin1").load()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise UsageError(f"cannot read the CIFAR file {path}: {error}") from None
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
