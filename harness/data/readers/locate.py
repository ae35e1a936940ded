"""Chooses among the readers.

What a dataset says about itself, in index files, lists or arrays, beats a guess from the names of its folders.
Where two readings give different data, neither is taken.
"""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cilbench.data.readers import lists
from cilbench.data.readers.arrays import npz_file, npz_files, read_digits
from cilbench.data.readers.cifar import cifar_batches
from cilbench.data.readers.class_lists import read_classes
from cilbench.data.readers.cub import cub_index
from cilbench.data.readers.download import download
from cilbench.data.readers.folders import class_folders, split_folders
from cilbench.data.readers.parquet import parquet_file, parquet_shards
from cilbench.data.readers.reading import Reading, files_in, holds_images, role_of, subfolders
from cilbench.data.source import FIXED_SPLIT, Source
from cilbench.protocols.datasets import DATASETS
from cilbench.protocols.errors import UsageError
from cilbench.protocols.schedule import DEFAULT_SEED, class_order

log = logging.getLogger(__name__)

_LEVELS_DOWN, _MOST_FOLDERS = 3, 20
"""A folder with more subfolders than this is one of classes, and no dataset is looked for inside it."""


def is_at_hand(dataset: str) -> bool:
    """False for a dataset that can be planned from its facts, before any download."""
    return dataset not in DATASETS or DATASETS[dataset].is_built_in


def open_source(dataset: str, path: Path | None, classes: Path | None = None) -> Source:
    """`classes` is a file that picks some of them."""
    facts = DATASETS.get(dataset)
    if facts and facts.is_built_in:
        if path:
            raise UsageError("digits is built in and takes no --data; for your own images use a custom_... protocol")
        source = replace(read_digits(), layout="scikit-learn's copy")
    elif path or (facts and facts.archive and (path := download(facts.archive))):
        source = _Search(dataset, takes_all=classes is not None).source_at(path.expanduser())
    else:
        raise UsageError(f"the dataset '{dataset}' needs --data PATH")
    if facts and not classes and len(source.class_names) != facts.classes:
        raise UsageError(
            f"{dataset} has {facts.classes} classes, but {path} holds {len(source.class_names)}; "
            "for other data use a custom_... protocol"
        )
    if facts and facts.has_own_split and source.split == FIXED_SPLIT:
        raise UsageError(
            f"{dataset} has test images of its own, but {path} ({source.layout}) does not say which; pass the folder "
            "that holds both splits, or use a custom_... protocol"
        )
    return source.only(read_classes(classes, source.class_names)) if classes else source


class _Search:
    def __init__(self, dataset: str, takes_all: bool) -> None:
        self.facts = DATASETS.get(dataset)
        self.classes = self.facts.classes if self.facts and not takes_all else None
        self.is_imagenet100 = dataset == "imagenet100" and not takes_all

    def source_at(self, path: Path) -> Source:
        if not path.exists():
            raise UsageError(f"no such data path: {path}")
        source = self._in_folder(path) if path.is_dir() else self._in_file(path).read()
        left_out = self._left_out(source.class_names)
        return (
            source.only(at for at, name in enumerate(source.class_names) if name not in left_out)
            if left_out
            else source
        )

    def _left_out(self, names: list[str]) -> Collection[str]:
        is_whole_imagenet = self.is_imagenet100 and len(names) == 1000
        return {names[label] for label in class_order(1000, DEFAULT_SEED)[100:]} if is_whole_imagenet else ()

    def _in_file(self, path: Path) -> Reading:
        suffix = path.suffix.lower()
        if path.name == "images.txt" and (index := next(self._cub(path.parent), None)):
            return index
        readers = {".npz": npz_file, ".parquet": parquet_file} | dict.fromkeys(lists.SUFFIXES, lists.list_file)
        if suffix not in readers:
            raise UsageError(
                f"--data takes a folder or a {', '.join(readers)} file, not {path.name}; unpack an archive first"
            )
        return readers[suffix](path)

    def _cub(self, root: Path) -> Iterator[Reading]:
        return cub_index(root, official_split=self.facts is None or self.facts.has_own_split)

    def _declared(self, root: Path) -> list[Reading]:
        found = [*cifar_batches(root), *self._cub(root), *npz_files(root), *parquet_shards(root)]
        return found + [each for folder in (root, *_plain_subfolders(root)) for each in lists.list_pairs(root, folder)]

    def _in_folder(self, root: Path) -> Source:
        level = [root]
        for _ in range(_LEVELS_DOWN + 1):
            declared = [reading for folder in level for reading in self._declared(folder)]
            guessed = [reading for folder in level for reading in split_folders(folder, self._left_out, folder == root)]
            if declared or guessed or (level == [root] and _single_lists(root)):
                return self._chosen(declared, guessed, root if len(level) > 1 else level[0])
            level = [inner for folder in level for inner in _plain_subfolders(folder)]
        return self._chosen([], [], root)

    def _chosen(self, declared: list[Reading], guessed: list[Reading], root: Path) -> Source:
        sources = [(reading, reading.read()) for reading in declared]
        # A named dataset is the one of its size, such as ImageNet-1000 beside the lists of a subset.
        fitting = [pair for pair in sources if self.classes in (None, len(pair[1].class_names))]
        if fitting or (sources and not guessed):
            return _agreed(fitting or sources)
        listed = []
        for reading in _single_lists(root):
            try:
                listed.append((reading, reading.read()))
            except UsageError as error:
                if not guessed:
                    raise UsageError(f"read as {reading.layout}: {error}") from None
                log.warning("%s was not used (%s)", reading.path, error)
        if with_split := [pair for pair in listed if pair[1].split != FIXED_SPLIT]:
            return _agreed(with_split)
        if not guessed and not listed:
            return self._classes_in(root)
        if not guessed:
            by_folders = None
            with suppress(UsageError):
                by_folders = class_folders(root, self._left_out).read()
            if by_folders and len(by_folders.class_names) > 1:
                _check_same_images(by_folders, [len(by_folders.train) + len(by_folders.test)], listed)
            return _agreed(listed)
        # A list that says nothing of splits labels a flat train/, or repeats what the class folders say.
        try:
            source = _agreed([(reading, reading.read()) for reading in guessed])
        except UsageError:
            if listed and all(role_of(Path(own.train.name_of(0)).parent.name) == "train" for _, own in listed):
                return _agreed(listed)
            raise
        _check_same_images(source, [len(source.train), len(source.test)], listed)
        return source

    def _classes_in(self, root: Path) -> Source:
        """The last resort, once it is sure that no list or neighbouring folder gives these images a split."""
        above = root.resolve().parent
        for reading in self._declared(above) if len(subfolders(above)) <= _MOST_FOLDERS else ():
            with suppress(UsageError):
                source = reading.read()
                first = source.train.images[0]
                if isinstance(first, Path) and first.resolve().is_relative_to(root.resolve()):
                    return source
        for folder in (root, *_plain_subfolders(root)):
            for path in files_in(folder, *lists.SUFFIXES, ".lst", ".list", ".json", ".jsonl"):
                if role_of(path.stem) and (lists.names_images(path) or lists.is_list(path, root)):
                    raise UsageError(
                        f"{path} lists one split, and is not of a pair that can be read: write train.txt and test.txt "
                        "with `path label` lines, or move it away"
                    )
        if role_of(root.resolve().name) and any(split_folders(above, self._left_out)):
            log.warning(
                "%s is one split of %s, and a fifth of it is held out; pass that folder to use its own", root, above
            )
        while (
            len(inside := subfolders(root)) == 1
            and subfolders(inner := next(iter(inside.values())))
            and not holds_images(inner)
        ):
            root = inner
        if not inside:
            archives = files_in(root, ".zip", ".tar", ".gz", ".tgz")
            remedy = (
                f"unpack {archives[0].name} first"
                if archives
                else "sort its images into some, or list them in a CSV file"
            )
            raise UsageError(f"{root} holds no class folders; {remedy}")
        return class_folders(root, self._left_out).read()


def _plain_subfolders(folder: Path) -> list[Path]:
    """Those that are no class's and no split's, and so may hold a dataset or its lists."""
    inside = subfolders(folder)
    plain = [path for name, path in inside.items() if not role_of(name)] if len(inside) <= _MOST_FOLDERS else []
    return [path for path in plain if os.access(path, os.R_OK) and not holds_images(path)]


def _single_lists(root: Path) -> list[Reading]:
    unsplit = [path for path in files_in(root, ".csv", ".tsv") if not role_of(path.stem)]
    return [lists.single_list(path, root) for path in unsplit if lists.is_list(path, root)]


def _check_same_images(by_folders: Source, sizes: list[int], listed: list[tuple[Reading, Source]]) -> None:
    for reading, own in listed:
        if len(own.train) + len(own.test) not in sizes:
            raise UsageError(
                f"the data can be read in two ways: as {by_folders.layout} (move {reading.path} away), or as "
                f"{reading.layout} (--data {reading.path})"
            )


def _agreed(found: list[tuple[Reading, Source]]) -> Source:
    (first, source), *others = found
    for other, theirs in others:
        if theirs.stamp != source.stamp:
            raise UsageError(
                f"the data can be read in two ways: as {first.layout} (--data {first.path}), or as {other.layout} "
                f"(--data {other.path}); pass one of those"
            )
    return source
