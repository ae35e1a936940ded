"""CSV files as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from cilbench.protocols.errors import UsageError

Headers = Mapping[str, Sequence[str]]
"""For each column that is wanted, its spellings: in lower case, and with only letters and digits."""


def read_utf8(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8, or as 'CSV UTF-8'") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def read_rows(path: Path, headers: Headers, required: Sequence[str]) -> list[tuple[int, dict[str, str]]] | None:
    """The numbered lines under the header, or None if no header has the required columns."""
    text = read_utf8(path)
    # Spreadsheets put titles above the header and pick the separator by locale: the header's names settle both.
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
        except csv.Error as error:
            raise UsageError(f"{path}, line {reader.line_num}: {error}") from None
        for position, (_, header) in enumerate(lines[:20]):
            names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
            columns = {
                role: names.index(found)
                for role, spellings in headers.items()
                if (found := next((name for name in spellings if name in names), None))
            }
            if all(role in columns for role in required):
                body = [(number, cells) for number, cells in lines[position + 1 :] if cells != header]
                return [
                    (number, _picked(cells, columns, len(header), f"{path}, line {number}")) for number, cells in body
                ]
    return None


def _picked(cells: list[str], columns: dict[str, int], width: int, place: str) -> dict[str, str]:
    if any(cells[width:]):
        raise UsageError(f"{place}: more cells than the header has; put quotes around a value with a separator in it")
    return {role: cells[column] if column < len(cells) else "" for role, column in columns.items()}
