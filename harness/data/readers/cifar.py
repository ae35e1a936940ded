"""Reader for CIFAR's own batches."""

import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cilbench.data.readers.reading import Reading
from cilbench.data.source import Labelled, Source
from cilbench.protocols.errors import UsageError

_LAYOUTS = {
    "batches.meta": ([f"data_batch_{n}" for n in range(1, 6)], "test_batch", ""),
    "meta": (["train"], "test", "fine_"),
}


def cifar_batches(root: Path) -> Iterator[Reading]:
    for meta, (_, test_file, _) in _LAYOUTS.items():
        if (root / meta).is_file() and (root / test_file).is_file():
            yield Reading("CIFAR's batches", root, partial(_read, root, meta))


def _read(root: Path, meta: str) -> Source:
    train_files, test_file, prefix = _LAYOUTS[meta]

    def labelled(names: list[str]) -> Labelled:
        batches = [_unpickle(root / name) for name in names]
        images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return images, [label for batch in batches for label in batch[f"{prefix}labels"]]

    source = Source.of(labelled(train_files), labelled([test_file]), "official split")
    names = _unpickle(root / meta)[f"{prefix}label_names"]
    return source.renamed(names[int(label)] for label in source.class_names)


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
