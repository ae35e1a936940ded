"""Readers for trees of image files: class folders, CUB's layout and ImageNet's."""

import os
from collections.abc import Collection
from pathlib import Path

from cilbench.data.source import Labelled, Source, files, normal, some
from cilbench.protocols.errors import UsageError
from cilbench.protocols.limits import MAX_CLASSES, check_limit
from cilbench.protocols.schedule import DEFAULT_SEED, class_order

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
"""In order of preference: a validation split is scored only where there is no test split."""
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


def read_folders(root: Path, imagenet100: bool = False) -> Source:
    """`train/` and `test/` class folders, or one folder of classes."""
    inside = {name.lower(): folder for name, folder in _subfolders(root).items()}
    train = next((inside[name] for name in TRAIN_NAMES if name in inside), None)
    test = next((inside[name] for name in TEST_NAMES if name in inside), None)
    # CIFAR-100 has a class called "train": only a folder that holds classes itself is a split.
    if train is None or not _subfolders(train):
        if train and test:
            raise UsageError(f"{train} holds no class folders")
        return Source.of(_class_folders(root))
    classes = sorted(_subfolders(train))
    only = None
    if imagenet100 and len(classes) == 1000:
        only = {classes[label] for label in class_order(1000, DEFAULT_SEED)[:100]}
    if test is None:
        if others := [folder.name for folder in inside.values() if folder != train]:
            raise UsageError(f"{root} has {train.name}/ but no test/ or val/; it holds {some(others)}")
        return Source.of(_class_folders(train, only))
    split = f"{train.name.lower()}/ and {test.name.lower()}/ folders"
    return Source.of(_class_folders(train, only), _class_folders(test, only), split)


def find_cub(root: Path) -> Path | None:
    return next((tree for tree in (root, root / "CUB_200_2011") if (tree / "images.txt").is_file()), None)


def read_cub(root: Path, official_split: bool) -> Source:
    paths, class_ids = _index(root / "images.txt"), _index(root / "image_class_labels.txt")
    names = _index(root / "classes.txt")

    def labelled(ids: Collection[int]) -> Labelled:
        return files([root / "images" / paths[image] for image in ids], [int(class_ids[image]) for image in ids])

    try:
        if official_split:
            is_training = _index(root / "train_test_split.txt")
            train, test = ([image for image in paths if is_training[image] == flag] for flag in "10")
            source = Source.of(labelled(train), labelled(test), "official split")
        else:
            source = Source.of(labelled(paths))
        return source.renamed([names[int(class_id)] for class_id in source.class_names])
    except KeyError as missing:
        raise UsageError(f"the index files in {root} disagree: one lacks the id {missing}") from None


def images_under(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = filter(_is_visible, folders)
        found += [Path(parent, name) for name in names if _is_visible(name)]
    return [path for path in found if path.suffix.lower() in IMAGE_SUFFIXES]


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def _subfolders(folder: Path) -> dict[str, Path]:
    with os.scandir(folder) as entries:
        return {normal(entry.name): Path(entry) for entry in entries if entry.is_dir() and _is_visible(entry.name)}


def _class_folders(root: Path, only: Collection[str] | None = None) -> Labelled:
    folders = _subfolders(root)
    check_limit(len(folders), MAX_CLASSES, f"class folders in {root}")
    if not folders:
        raise UsageError(f"{root} holds no class folders")
    paths, classes = [], []
    for name, folder in folders.items():
        if only is None or name in only:
            images = images_under(folder)
            if not images:
                raise UsageError(f"the class folder {folder} holds no images")
            paths += images
            classes += [name] * len(images)
    return files(paths, classes)


def _index(path: Path) -> dict[int, str]:
    """One of CUB's files of `id value` lines."""
    try:
        rows = [line.split(maxsplit=1) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        return {int(key): value.strip() for key, value in rows}
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the index file {path}: {error}") from None
