"""Readers for lists of images with their labels: CSV files and `path label` lines, alone or one for each split."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from cilbench.data.readers.labels import as_classes, is_missing
from cilbench.data.readers.reading import (
    IMAGE_SUFFIXES,
    SCORED,
    Reading,
    by_role,
    files_in,
    is_image,
    plainest,
    role_of,
    subfolders,
    without_role,
)
from cilbench.data.source import Labelled, Source, files, normal
from cilbench.protocols.errors import UsageError
from cilbench.spreadsheets import read_rows, read_utf8

SUFFIXES = (".csv", ".tsv", ".txt")
_HEADERS = {
    "path": (
        "path",
        "filepath",
        "filepaths",
        "imagepath",
        "imgpath",
        "file",
        "filename",
        "image",
        "img",
        "imagename",
        "imageid",
        "id",
    ),
    "label": ("label", "class", "classname", "category", "target", "labels", "classid"),
    "split": ("split", "set", "subset", "partition"),
    "perhaps split": ("phase", "usage", "dataset"),
    "flag": ("istrain", "istraining", "istest", "isval", "isvalid", "isvalidation"),
}
_MOST_FOLDERS_TO_TRY = 20


class _Line(NamedTuple):
    place: str
    path: str
    label: str
    split: str | None


class _Row(NamedTuple):
    path: Path
    label: str
    role: str


def list_pairs(root: Path, folder: Path) -> Iterator[Reading]:
    """Lists in `folder` whose names differ only in the split, of images under `root`."""
    lists = [path for path in files_in(folder, *SUFFIXES) if role_of(path.stem)]
    for train in lists:
        alike = [path for path in lists if without_role(path.name) == without_role(train.name)]
        twins = {role: plainest(own)[0] for role, own in by_role(alike, lambda path: path.stem).items()}
        if role_of(train.stem) == "train" and len(twins) > 1 and is_list(train, root):
            yield Reading(f"lists like {train.name}", train, partial(_read, twins, root))


def single_list(path: Path, root: Path) -> Reading:
    return Reading(f"the list {path.name}", path, partial(_read, {"": path}, root))


def list_file(path: Path) -> Reading:
    """With the other splits' lists, if it is one of several."""
    fellows = (
        each for each in list_pairs(path.parent, path.parent) if without_role(each.path.name) == without_role(path.name)
    )
    return (next(fellows, None) if role_of(path.stem) else None) or single_list(path, path.parent)


def is_list(path: Path, root: Path) -> bool:
    """Whether it names images, unlike a log or a list of classes."""
    try:
        return any(is_image(line.path) or _Finder(path, root).find(line.path) for line in _lines(path)[:1])
    except UsageError:  # reading it will name the fault, unless it is only a table about the images
        return bool(role_of(path.stem)) and names_images(path)


def names_images(path: Path) -> bool:
    """Whether a text file of any form starts with the names of images."""
    with path.open("rb") as file:
        start = file.read(4096).lower()
    return sum(start.count(suffix.encode()) for suffix in IMAGE_SUFFIXES) > 1


def _read(lists: dict[str, Path], root: Path) -> Source:
    rows, places = dict[str, _Row](), list[str]()
    for role, path in lists.items():
        lines, finder = _lines(path, labels_optional=role in SCORED), _Finder(path, root)
        if role in SCORED and len(lists) > 2 and all(is_missing(line.label) or line.label == "-1" for line in lines):
            continue
        for line in lines:
            row = _Row(finder.existing(line), line.label, role or _role_in(line))
            # An image listed on both sides would leak the test set into training.
            if rows.setdefault(os.path.realpath(row.path), row)[1:] != row[1:]:
                raise UsageError(f"{line.place}: {row.path.name} is listed before with another label or split")
            places += [line.place] * (len(rows) - len(places))
    listed = list(rows.values())
    split = "split column" if "" in lists else "a list for each split"
    if not any(row.role for row in listed):
        listed, split = _split_by_folders(listed), "train and test folders"
    labelled = {row.role for row in listed if not is_missing(row.label)}
    scored = next((role for role in SCORED if role in labelled), None)
    if "" not in lists and scored is None:
        raise UsageError(f"{next(path for role, path in lists.items() if role != 'train')} has no labels")
    used = [at for at, row in enumerate(listed) if row.role in ("train", scored)]
    classes = as_classes([listed[at].label for at in used], lambda row: places[used[row]])

    def of(role: str) -> Labelled:
        chosen = [row for row, at in enumerate(used) if listed[at].role == role]
        return files([listed[used[row]].path for row in chosen], [classes[row] for row in chosen])

    source = Source.of(of("train"), of(scored) if scored else None, split)
    names = _folder_names([listed[at].path for at in used], classes)
    return source.renamed(names.get(name, name) for name in source.class_names)


def _role_in(line: _Line) -> str:
    if line.split is not None and role_of(line.split) is None:
        raise UsageError(f"{line.place}: the split is '{line.split}', not train, val or test")
    return role_of(line.split or "") or ""


def _split_by_folders(rows: list[_Row]) -> list[_Row]:
    """A list that says nothing of splits may still run through train/ and test/."""
    depth = len(Path(os.path.commonpath([row.path.absolute() for row in rows])).parts) if rows else 0

    def role(row: _Row) -> str | None:
        folders = [name for name in row.path.absolute().parts[depth:-1] if normal(name) != normal(row.label)]
        return next(filter(None, map(cached_role_of, folders)), None)

    cached_role_of = cache(role_of)
    roles = [role(row) for row in rows]
    if "train" not in roles or not {*roles} & {*SCORED}:
        return [row._replace(role="train") for row in rows]
    if None in roles:
        raise UsageError(f"{rows[roles.index(None)].path} is in no split's folder, unlike others: add a split column")
    return [row._replace(role=own or "") for row, own in zip(rows, roles, strict=True)]


def _folder_names(paths: Sequence[Path], classes: Sequence[int] | Sequence[str]) -> dict[str, str]:
    """Numbered classes that each have a folder of their own take its name."""
    for depth in (2, 3) if classes and isinstance(classes[0], int) else ():
        pairs = {(str(label), normal(path.parts[-depth:][0])) for path, label in zip(paths, classes, strict=True)}
        if len(pairs) == len({label for label, _ in pairs}) == len({name for _, name in pairs}) > 1:
            return dict(pairs)
    return {}


def _lines(path: Path, labels_optional: bool = False) -> list[_Line]:
    if path.suffix.lower() == ".txt":
        return list(_text_lines(path))
    rows = read_rows(path, _HEADERS, required=("path", "label"))
    if rows is None and names_images(path):
        with suppress(UsageError):  # two columns need no header
            return list(_text_lines(path))
    if rows is None and labels_optional:
        rows = read_rows(path, _HEADERS, required=("path",))
    if rows is None:
        raise UsageError(f"{path} needs a header with the columns 'path' and 'label', and optionally 'split'")
    if any(role_of(row.get("perhaps split", "")) for _, row in rows):
        rows = [(number, {"split": row["perhaps split"]} | row) for number, row in rows]
    if rows and "flag" in rows[0][1] and "split" not in rows[0][1]:
        raise UsageError(f"{path} marks its split with a flag; give it a column 'split' of train and test")
    return [
        _Line(f"{path}, line {number}", row["path"], row.get("label", ""), row.get("split")) for number, row in rows
    ]


def _text_lines(path: Path) -> Iterator[_Line]:
    """`path label`, or a path alone whose folder is its class."""
    suffixes = "|".join(map(re.escape, IMAGE_SUFFIXES))
    with_suffix = re.compile(rf'"?(.+?(?:{suffixes}))"?(?:[\s,;]+"?(.*?)"?)?', re.IGNORECASE)
    without = re.compile(r"([^\s,;]+)[\s,;]+([^/\\]*)")
    lines = [(number, text.strip()) for number, text in enumerate(read_utf8(path).splitlines(), start=1)]
    lines = [(number, text) for number, text in lines if text and not text.startswith("#")]
    has_header = len(lines) > 1 and not with_suffix.fullmatch(lines[0][1]) and bool(with_suffix.fullmatch(lines[1][1]))
    for number, text in lines[has_header:]:
        found = with_suffix.fullmatch(text) or without.fullmatch(text)
        written, label = found.groups() if found else (text, None)
        if label and re.search(r"[,;\t]|^-?\d+ +-?\d+", label):
            raise UsageError(f"{path}, line {number}: '{label}' is more than a label; use a CSV file with a header")
        folders = written.replace("\\", "/").split("/")[:-1]
        own_folder = folders[-1] if folders and folders[-1] != "images" and not role_of(folders[-1]) else ""
        yield _Line(f"{path}, line {number}", written, label or own_folder, None)


class _Finder:
    """Finds a list's images. Its first image settles which folder its paths start from."""

    def __init__(self, listing: Path, root: Path) -> None:
        self.listing, self.root, self.role = listing, root, role_of(listing.stem) or ""
        self.base: Path | None = None

    def existing(self, line: _Line) -> Path:
        if not line.path:
            raise UsageError(f"{line.place}: no path")
        if (found := self.find(line.path)) is None:
            raise UsageError(f"{line.place}: no such image: {(self.base or self.listing.parent) / line.path}")
        return found

    def find(self, written: str) -> Path | None:
        if self.base:
            return _image_at(self.base, written)
        for bases in self._candidates():
            found = {image.resolve(): (base, image) for base in bases if (image := _image_at(base, written))}
            if len(found) > 1:
                first, second, *_ = (image for _, image in found.values())
                raise UsageError(f"{self.listing}: '{written}' could be {first} or {second}; write the folder too")
            for self.base, image in found.values():
                return image
        return None

    def _candidates(self) -> Iterator[list[Path]]:
        """From the likeliest on. Those that come together are equally likely."""
        yield from ([self.listing.parent], [self.listing.parent / "images"])
        roots = dict.fromkeys([self.root, self.listing.absolute().parent.parent])
        for root in roots:
            inside = list(subfolders(root).values())[:_MOST_FOLDERS_TO_TRY]
            own = [folder for folder in inside if role_of(folder.name) == self.role]
            yield from (
                [root],
                own,
                [folder / "images" for folder in own],
                inside if root == self.root else [root / "images"],
            )


def _image_at(base: Path, written: str) -> Path | None:
    written = written.replace("\\", "/")
    suffixes = [""] if is_image(written) else ["", *IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES)]
    # The list and the disk may come from systems that spell accents differently.
    spellings = dict.fromkeys(unicodedata.normalize(form, written) for form in ("NFC", "NFD"))
    spellings |= dict.fromkeys([name.lstrip("/") for name in spellings])  # some lists start relative paths with a slash
    paths = (base / os.path.expanduser(name + suffix) for name in spellings for suffix in suffixes)  # noqa: PTH111
    return next(filter(os.path.isfile, paths), None)
