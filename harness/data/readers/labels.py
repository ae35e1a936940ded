"""Labels as people write them in lists and arrays."""

import re
from collections.abc import Callable, Sequence

from cilbench.data.source import normal
from cilbench.protocols.errors import UsageError

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-"}
_WHOLE = re.compile(r"[+-]?\d+(\.0*)?")


def is_missing(label: str) -> bool:
    return label.strip().lower() in _MISSING


def as_classes(labels: Sequence[str], place: Callable[[int], str]) -> list[int] | list[str]:
    """Numbers if all are whole numbers, so that they sort as such. `place` names a row for a message."""
    first_rows = dict(zip(labels[::-1], range(len(labels) - 1, -1, -1), strict=True))
    spellings = sorted(first_rows, key=first_rows.__getitem__)
    for label in filter(is_missing, spellings):
        raise UsageError(f"{place(first_rows[label])}: no label" + f" ('{label}')" * bool(label))
    if all(_WHOLE.fullmatch(label.strip()) for label in spellings):
        numbers = {label: int(label.partition(".")[0]) for label in spellings}
        return [numbers[label] for label in labels]
    names, seen = {label: normal(label.strip()) for label in spellings}, dict[str, str]()
    for label, name in names.items():
        # Single letters are classes of their own in either case.
        gist = re.sub(r"(?<!\d)[\s_-]+|[\s_-]+(?!\d)", "", name.casefold()) if len(name) > 1 else name
        gist = str(int(name.partition(".")[0])) if _WHOLE.fullmatch(name) else gist
        if names[other := seen.setdefault(gist, label)] != name:
            here, there = place(first_rows[label]), place(first_rows[other])
            raise UsageError(f"{here}: the label '{name}' is spelt '{names[other]}' in {there}")
    return [names[label] for label in labels]


def named(classes: Sequence[str], names: Sequence[str], origin: str) -> list[str]:
    """The names of numbered classes, from a list that counts from 0, from 1, or has just those classes."""
    if not all(re.fullmatch(r"-?\d+", label) for label in classes):
        return list(classes)
    numbers = list(map(int, classes))
    if min(numbers) >= 0 and max(numbers) < len(names):
        found = [names[number] for number in numbers]
    elif len(names) == len(numbers):
        found = list(names)
    else:
        raise UsageError(f"{origin} has {len(names)} class names for labels from {min(numbers)} to {max(numbers)}")
    # Two classes may share a name, as ImageNet's cranes do. A list with one name for each image is something else.
    if len(set(names)) < len(names) / 2:
        raise UsageError(f"{origin} repeats its class names: give each once, in the order of the labels")
    return found
