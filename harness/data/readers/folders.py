"""Readers that go by the names of folders: one folder of classes, or one such for each split."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from cilbench.data.readers.reading import (
    SCORED,
    Reading,
    by_role,
    entries,
    holds_images,
    is_image,
    plainest,
    role_of,
    subfolders,
)
from cilbench.data.source import Labelled, Source, files, some
from cilbench.protocols.errors import UsageError
from cilbench.protocols.limits import MAX_CLASSES, check_limit
from cilbench.spreadsheets import read_utf8

Pick = Callable[[list[str]], Collection[str]]
"""Given the class folders' names, those to leave out before their images are listed."""

_MOST_SPLIT_FOLDERS = 8
_ANNOTATIONS = "val_annotations.txt"


def split_folders(root: Path, pick: Pick, even_unlabelled: bool = False) -> Iterator[Reading]:
    """Reading unlabelled ones gives an error that says what they lack."""
    inside = subfolders(root)
    roles = {role: plainest(own) for role, own in by_role(inside.values(), lambda folder: folder.name).items()}
    if "train" not in roles:
        return
    # CIFAR-100 has a class called "train": only a folder that holds classes itself is a split.
    others = (folder for folder in inside.values() if not role_of(folder.name))
    is_split = (len(roles) > 1 or len(inside) <= _MOST_SPLIT_FOLDERS) and _class_root(roles["train"][0])
    if is_split or (even_unlabelled and len(roles) > 1 and not any(map(holds_images, others))):
        yield Reading("train and test folders of classes", root, partial(_read_splits, root, roles, pick))


def class_folders(root: Path, pick: Pick) -> Reading:
    return Reading("one folder of classes", root, partial(_read_classes, root, pick))


def images_under(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Through links too. `above` are the real folders that led here."""
    real = folder.resolve()
    if any(earlier.is_relative_to(real) for earlier in above):
        raise UsageError(f"the link {folder} leads back to {real}, in a cycle")
    found = []
    for entry in entries(folder):
        _check_link(entry)
        if entry.is_dir():
            found += images_under(folder / entry.name, (*above, real))
        elif is_image(entry.name):
            found.append(folder / entry.name)
    return found


def _check_link(entry: os.DirEntry[str]) -> None:
    if entry.is_symlink() and not Path(entry).exists():
        raise UsageError(f"the link {entry.path} leads nowhere")


def _read_splits(root: Path, roles: dict[str, list[Path]], pick: Pick) -> Source:
    train = _only(roles["train"], "train")
    if (classes := _class_root(train)) is None:
        raise UsageError(_unlabelled(train))
    left_out = pick(list(subfolders(classes)))
    for test in (_only(roles[role], role) for role in SCORED if role in roles):
        split = f"{train.name.lower()}/ and {test.name.lower()}/ folders"
        if (test / _ANNOTATIONS).is_file() and not _class_root(test):
            return Source.of(
                _labelled(classes, left_out), _annotated(test, left_out), f"{split}, labelled by {_ANNOTATIONS}"
            )
        if test_classes := _class_root(test):
            return Source.of(_labelled(classes, left_out), _labelled(test_classes, left_out), split)
    for role in filter(roles.__contains__, SCORED):
        raise UsageError(f"{_unlabelled(roles[role][0])}; or pass {classes} to hold out a fifth of that")
    if others := [folder.name for folder in subfolders(root).values() if folder != train]:
        raise UsageError(f"{root} has {train.name}/ but no test/ or val/; it holds {some(others)}")
    return Source.of(_labelled(classes, left_out))


def _unlabelled(folder: Path) -> str:
    return (
        f"{folder} holds no class folders: sort its images into some, or list both splits with their labels in "
        "train.csv and test.csv"
    )


def _only(folders: list[Path], role: str) -> Path:
    if len(folders) > 1:
        names = some(folder.name for folder in folders)
        raise UsageError(f"in {folders[0].parent}, each of {names} could be the {role} split: keep one there")
    return folders[0]


def _class_root(split: Path) -> Path | None:
    """The folder whose subfolders are the classes: the split's own, or one that an archive has wrapped in it."""
    inside = list(subfolders(split).values())
    if len(inside) == 1 and not holds_images(inside[0]):
        return _class_root(inside[0])
    return split if len(inside) > 1 else None


def _annotated(split: Path, left_out: Collection[str]) -> Labelled:
    """Tiny-ImageNet's: a file name, a class and a box on each line."""
    lines = filter(None, map(str.strip, read_utf8(split / _ANNOTATIONS).splitlines()))
    rows = [line.split("\t" if "\t" in line else None) for line in lines]
    if not all(len(row) > 1 for row in rows):
        raise UsageError(f"each line of {split / _ANNOTATIONS} needs a file name and a class")
    rows = [row for row in rows if row[1] not in left_out]
    return files([split / "images" / row[0] for row in rows], [row[1] for row in rows])


def _read_classes(root: Path, pick: Pick) -> Source:
    folders = subfolders(root)
    check_limit(len(folders), MAX_CLASSES, f"class folders in {root}")
    left_out = pick(list(folders))
    inner = [subfolders(folder) for folder in folders.values()]
    if inner and all(
        {"train", "test"} <= set(map(role_of, own)) or {"train", "val"} <= set(map(role_of, own)) for own in inner
    ):
        scored = "test" if all("test" in map(role_of, own) for own in inner) else "val"
        return Source.of(
            _labelled(root, left_out, "train"), _labelled(root, left_out, scored), f"train/ and {scored}/ in each class"
        )
    shared = [name for name, count in Counter(name for own in inner for name in own).items() if count == len(inner)]
    if len(shared) > 1 and len(folders) <= max(3, len(shared)) and not any(map(holds_images, folders.values())):
        raise UsageError(
            f"{root} can be read with the classes {some(folders)}, or with those as splits of the classes "
            f"{some(shared)}: name the splits train/ and test/, pass one of them, or list the images in a CSV file"
        )
    return Source.of(_labelled(root, left_out))


def _labelled(root: Path, left_out: Collection[str], role: str | None = None) -> Labelled:
    """With a `role`, of that split's folder inside each class."""
    folders = subfolders(root)
    check_limit(len(folders), MAX_CLASSES, f"class folders in {root}")
    for entry in entries(root):
        _check_link(entry)
    paths, classes = [], []
    for name, folder in folders.items():
        if name not in left_out:
            places = [each for each in subfolders(folder).values() if role_of(each.name) == role] if role else [folder]
            images = [image for place in places for image in images_under(place, (root.resolve(),))]
            if not images:
                raise UsageError(f"the class folder {folder} holds no images")
            paths += images
            classes += [name] * len(images)
    return files(paths, classes)
