"""What the readers share: a way to read a folder, the names of splits, and the folder's entries."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cilbench.data.source import Source, normal

IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
SCORED = ("test", "val")
"""In order of preference: a validation split is scored only where there is no labelled test split."""
_ROLES = {"train": "train(ing|val)?", "test": "test(ing)?", "val": "val|valid|validation|eval|evaluation|dev"}
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


class Reading(NamedTuple):
    """One way to read a dataset."""

    layout: str
    path: Path
    """What to pass as `--data` to get this reading and no other."""
    reader: Callable[[], Source]

    def read(self) -> Source:
        return replace(self.reader(), layout=self.layout)


def role_of(name: str) -> str | None:
    """train, test or val, if one word of the name says so: `seg_train`, `TestImages`, `val2017`, `trainset`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    patterns = {role: rf"({spellings})(set|data|list|images|imgs)?" for role, spellings in _ROLES.items()}
    roles = [role for role, pattern in patterns.items() if any(re.fullmatch(pattern, word) for word in words)]
    return roles[0] if len(roles) == 1 else None


def is_about_splits(name: str) -> bool:
    """For a column or an array that no reader has a use for."""
    return bool(re.fullmatch(r"split|splits|set|subset|partition|phase|usage|is[_ ]?(train|test|val).*", name.lower()))


def plainest(paths: list[Path]) -> list[Path]:
    """`test` wins over `test_hard`, and `train` over `trainval`."""
    return [path for path in paths if path.stem.lower() in _ROLES] or paths


def without_role(name: str) -> str:
    """What `train_100.txt` and `val_100.txt` have in common."""
    return re.sub("training|train|testing|test|validation|valid|evaluation|eval|val|dev", "", name.lower())


def by_role[Item](items: Iterable[Item], name_of: Callable[[Item], str]) -> dict[str, list[Item]]:
    roles: dict[str, list[Item]] = {}
    for item in items:
        if role := role_of(name_of(item)):
            roles.setdefault(role, []).append(item)
    return roles


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Without what is hidden or a system's own."""
    with os.scandir(folder) as found:
        return [entry for entry in found if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS]


def subfolders(folder: Path) -> dict[str, Path]:
    return dict(sorted((normal(entry.name), Path(entry)) for entry in entries(folder) if entry.is_dir()))


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    return sorted(Path(entry) for entry in entries(folder) if entry.name.lower().endswith(suffixes) and entry.is_file())


def holds_images(folder: Path) -> bool:
    """In itself, not further down."""
    with os.scandir(folder) as found:
        return any(is_image(entry.name) and not entry.name.startswith(".") for entry in found)
