"""The files of `--classes` and `--class-order`."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cilbench.data.source import normal
from cilbench.protocols.errors import UsageError, unknown
from cilbench.spreadsheets import read_utf8

_WHOLE_FLOAT = re.compile(r"\d+\.0+|\d\.\d+e\+0\d")
"""As NumPy saves a number."""


def read_classes(path: Path, class_names: Sequence[str]) -> list[int]:
    """The labels that the file lists: by name or, if not all are names, by their number from 0 in the label order."""
    labels = {name: label for label, name in enumerate(class_names)}
    items = _items(normal(read_utf8(path.expanduser())), labels)
    if not items:
        raise UsageError(f"{path} lists no classes")
    if all(item.isdecimal() for item in items) and not all(name.isdecimal() for name in class_names):
        labels = {str(label): label for label in range(len(class_names))}
    elif all(name.isdecimal() for name in class_names) and not labels.keys() >= {*items}:
        labels = {str(int(name)): label for name, label in labels.items()}  # 7 for the folder 007
    for item in items:
        if item not in labels:
            problem = f"there is no class {item}" if item.isdecimal() else unknown("class", item, labels)
            raise UsageError(f"{path}: {str(problem).partition('; choose from')[0]}")
    for item, count in Counter(items).most_common(1):
        if count > 1:
            raise UsageError(f"{path} lists '{item}' {count} times")
    return [labels[item] for item in items]


def _items(text: str, names: dict[str, int]) -> list[str]:
    """A JSON list; a class on each line, perhaps each with a remark after it; or several on a line."""
    with suppress(ValueError):
        if isinstance(listed := json.loads(text), list):
            return [str(item) for item in listed]
    lines = [line for line in map(str.strip, text.splitlines()) if line and (line in names or line[0] != "#")]
    words = [line.split() for line in lines]
    if (
        len(lines) > 1
        and all(own[0] in names and own[1:2] and own[1] not in names for own in words)
        and not names.keys() & lines
    ):
        return [own[0] for own in words]
    return [item for line in lines for item in _on_line(line, names)]


def _on_line(line: str, names: dict[str, int]) -> list[str]:
    if line in names:
        return [line]
    parts = [part.strip(" '\"") for part in re.split(r"[,;\t]", line.strip("[]")) if part.strip(" '\"")]
    words = [str(int(float(word))) if _WHOLE_FLOAT.fullmatch(word) else word for part in parts for word in part.split()]
    return next((own for own in (parts, words) if all(item in names or item.isdecimal() for item in own)), parts)
