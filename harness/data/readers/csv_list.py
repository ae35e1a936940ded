"""Reader for a CSV file of image paths and labels, with or without a column for the split."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

from cilbench.data.readers.folders import TEST_NAMES, TRAIN_NAMES
from cilbench.data.source import Labelled, Source, files, normal
from cilbench.protocols.errors import UsageError
from cilbench.spreadsheets import read_rows

_HEADERS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "img"),
    "label": ("label", "class", "classname", "category", "target"),
    "split": ("split", "set", "subset", "partition"),
}


class _Row(NamedTuple):
    path: Path
    label: str
    split: str


def read_csv(path: Path) -> Source:
    """Paths are relative to the file."""
    rows = _rows(path)

    def labelled(*splits: str) -> Labelled:
        chosen = [row for row in rows if row.split in splits]
        return files([row.path for row in chosen], [row.label for row in chosen])

    present = {row.split for row in rows}
    test = next((name for name in TEST_NAMES if name in present), None)
    return Source.of(labelled(*TRAIN_NAMES), labelled(test) if test else None, "split column")


def _rows(path: Path) -> list[_Row]:
    lines = read_rows(path, _HEADERS, required=("path", "label"))
    if lines is None:
        raise UsageError(f"{path} needs a header with the columns 'path' and 'label', and optionally 'split'")
    rows: dict[Path, _Row] = {}
    for number, cells in lines:
        values = {name: normal(cell) for name, cell in cells.items()}
        split = values.get("split", "train").lower()
        if not values["path"] or not values["label"]:
            raise UsageError(f"{path}, line {number}: no {'label' if values['path'] else 'path'}")
        if split not in TRAIN_NAMES + TEST_NAMES:
            raise UsageError(f"{path}, line {number}: the split is '{split}', not train, val or test")
        written = values["path"].replace("\\", "/")
        # The list and the disk may come from systems that spell accents differently.
        spellings = [path.parent / Path(unicodedata.normalize(form, written)).expanduser() for form in ("NFC", "NFD")]
        image = next(filter(Path.is_file, spellings), None)
        if image is None:
            raise UsageError(f"{path}, line {number}: no such image: {spellings[0]}")
        row = _Row(image, values["label"], split)
        # An image listed on both sides would leak the test set into training.
        if rows.setdefault(row.path.resolve(), row) != row:
            raise UsageError(f"{path}, line {number}: {row.path.name} is listed before with another label or split")
    return list(rows.values())
