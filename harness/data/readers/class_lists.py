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
    """A JSON list; a class on each line, perhaps with a remark after it; or several on a line."""
    with suppress(ValueError):
        if isinstance(listed := json.loads(text), list):
            return [str(item) for item in listed]
    items = []
    for line in filter(None, map(str.strip, text.splitlines())):
        parts = [part.strip(" '\"") for part in re.split(r"[,;\t]", line.strip("[]")) if part.strip(" '\"")]
        words = [word for part in parts for word in part.split()]
        if line in names:
            items.append(line)
        elif not line.startswith("#"):
            whole = (own for own in (parts, words) if all(item in names or item.isdecimal() for item in own))
            items += next(whole, words[:1] if words and words[0] in names else parts)
    return items
