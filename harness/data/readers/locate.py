"""Picks the reader for a dataset's name and a user's path."""

from pathlib import Path

from cilbench.data.readers.arrays import find_cifar, read_cifar, read_digits, read_npz
from cilbench.data.readers.csv_list import read_csv
from cilbench.data.readers.download import download
from cilbench.data.readers.folders import find_cub, read_cub, read_folders
from cilbench.data.source import Source
from cilbench.protocols.datasets import DATASETS
from cilbench.protocols.errors import UsageError


def is_at_hand(dataset: str) -> bool:
    """False for a dataset that can be planned from its facts, before any download."""
    return dataset not in DATASETS or DATASETS[dataset].is_built_in


def open_source(dataset: str, path: Path | None) -> Source:
    facts = DATASETS.get(dataset)
    if dataset == "digits":
        if path:
            raise UsageError("digits is built in and takes no --data; for your own images use a custom_... protocol")
        return read_digits()
    if path is None:
        if not (facts and facts.archive):
            raise UsageError(f"the dataset '{dataset}' needs --data PATH")
        path = download(facts.archive)
    source = _read(dataset, path.expanduser())
    if facts and len(source.class_names) != facts.classes:
        raise UsageError(
            f"{dataset} has {facts.classes} classes, but {path} holds {len(source.class_names)}; "
            "for other data use a custom_... protocol"
        )
    return source


def _read(dataset: str, path: Path) -> Source:
    if not path.exists():
        raise UsageError(f"no such data path: {path}")
    if path.is_file():
        if path.suffix.lower() == ".npz":
            return read_npz(path)
        if path.suffix.lower() in (".csv", ".tsv"):
            return read_csv(path)
        raise UsageError(
            f"--data takes a folder, an .npz file or a .csv file, not {path.name}; unpack an archive first"
        )
    if dataset in ("cifar10", "cifar100") and (tree := find_cifar(path, dataset)):
        return read_cifar(tree, dataset)
    if tree := find_cub(path):
        return read_cub(tree, official_split=dataset != "cub")
    return read_folders(path, imagenet100=dataset == "imagenet100")
