"""Reader for a CSV file of image paths and labels, with or without a column for the split."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from cilbench.data.readers.folders import TEST_NAMES, TRAIN_NAMES
from cilbench.data.source import Labelled, Source, files, normal
from cilbench.protocols.errors import UsageError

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
    lines, columns = _table(path)
    rows: dict[Path, _Row] = {}
    for number, cells in lines:
        values = {name: normal(cells[column]) if column < len(cells) else "" for name, column in columns.items()}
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


def _table(path: Path) -> tuple[list[tuple[int, list[str]]], dict[str, int]]:
    """The numbered lines under the header, and which column holds what."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from None
    # Spreadsheets put titles above the header and pick the separator by locale: the header's names settle both.
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
        except csv.Error as error:
            raise UsageError(f"{path}, line {reader.line_num}: {error}") from None
        for position, (_, cells) in enumerate(lines[:20]):
            names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            columns = {
                role: names.index(found)
                for role, spellings in _HEADERS.items()
                if (found := next((name for name in spellings if name in names), None))
            }
            if "path" in columns and "label" in columns:
                return [line for line in lines[position + 1 :] if line[1] != cells], columns
    raise UsageError(f"{path} needs a header with the columns 'path' and 'label', and optionally 'split'")
