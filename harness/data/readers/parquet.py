"""Reader for the Hugging Face hub's parquet files: a column of encoded images and one of labels."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cilbench.data.readers.labels import as_classes, named
from cilbench.data.readers.reading import (
    SCORED,
    Reading,
    by_role,
    files_in,
    is_about_splits,
    role_of,
    subfolders,
    without_role,
)
from cilbench.data.source import Encoded, Source, objects
from cilbench.protocols.errors import UsageError
from cilbench.protocols.limits import MAX_PARQUET_BYTES, check_limit

_LABELS = ("label", "labels", "fine_label", "class", "target")


def parquet_shards(root: Path) -> Iterator[Reading]:
    """Shards named after their splits, or lying in folders that are."""
    sets: dict[str, list[Path]] = {}
    for path in files_in(root, ".parquet"):
        sets.setdefault(_set_of(path), []).append(path)
    found = [by_role(paths, lambda path: path.stem) for paths in sets.values()]
    if not any(found):
        folders = [folder for name, folder in subfolders(root).items() if role_of(name)]
        inside = [path for folder in folders for path in files_in(folder, ".parquet")]
        found = [by_role(inside, lambda path: path.parent.name)]
    for shards in found:
        if "train" in shards:
            yield Reading("parquet files", shards["train"][0], partial(_read, shards))


def parquet_file(path: Path) -> Reading:
    """With its fellow shards, if it is one."""
    if role_of(path.stem):
        fellows = (each for each in parquet_shards(path.parent) if _set_of(each.path) == _set_of(path))
    else:
        fellows = (each for each in parquet_shards(path.parent.parent) if role_of(path.parent.name))
    return next(fellows, None) or Reading("parquet files", path, partial(_read, {"train": [path]}))


def _set_of(path: Path) -> str:
    """What all the shards of one dataset have in common."""
    return without_role(re.sub(r"[-_.]?\d+(-of-\d+.*)?$", "", path.stem))


def _read(shards: dict[str, list[Path]]) -> Source:
    check_limit(
        sum(path.stat().st_size for own in shards.values() for path in own), MAX_PARQUET_BYTES, "bytes of parquet"
    )
    images, labels, names = _rows(shards["train"])
    count, split = len(images), None
    for role in filter(shards.__contains__, SCORED):
        more, their_labels, their_names = _rows(shards[role])
        if names and their_names and names != their_names:
            raise UsageError(f"{shards[role][0]} numbers its classes otherwise than {shards['train'][0]}")
        if set(their_labels) - {"-1", ""}:  # the hub's marks of an unlabelled split
            images, labels, split = images + more, labels + their_labels, f"train and {role} files"
            break
    classes = as_classes(["" if label == "-1" else label for label in labels], lambda row: images[row].name)
    train, test = (objects(images[:count]), classes[:count]), (objects(images[count:]), classes[count:])
    source = Source.of(train, test, split) if split else Source.of(train)
    return source.renamed(named(source.class_names, names, str(shards["train"][0]))) if names else source


def _rows(paths: Sequence[Path]) -> tuple[list[Encoded], list[str], list[str]]:
    """The images, their labels, and the names that the hub has stored for those."""
    import pyarrow  # slow to import
    from pyarrow import parquet

    images, labels, names = [], [], list[str]()
    if (counted := re.search(r"-of-(\d+)", paths[0].stem)) and int(counted[1]) != len(paths):
        raise UsageError(f"{paths[0]} is one of {int(counted[1])} shards, and {len(paths)} are there")
    for path in paths:
        try:
            file = parquet.ParquetFile(path)
            schema = file.schema_arrow
            pictures = [field.name for field in schema if "binary" in str(field.type)]
            label = next((name for name in _LABELS if name in schema.names), None)
            if len(pictures) != 1 or label is None:
                raise ValueError(
                    f"it needs one column of images and a 'label' column, and has {', '.join(schema.names)}"
                )
            for name in filter(
                is_about_splits, [] if role_of(path.stem) or role_of(path.parent.name) else schema.names
            ):
                raise ValueError(f"it gives its split in '{name}'; save each split to a file of its own name")
            rows = (row for batch in file.iter_batches(256, columns=[*pictures, label]) for row in batch.to_pylist())
            for number, row in enumerate(rows):
                images.append(Encoded(f"{path}, row {number}", _content(row[pictures[0]])))
                labels.append("" if row[label] is None else str(row[label]))
            described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            names = described.get("info", {}).get("features", {}).get(label, {}).get("names", names)
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            raise UsageError(f"cannot read {path}: {error}") from None
    return images, labels, names


def _content(cell: Any) -> bytes:
    return (cell.get("bytes") if isinstance(cell, dict) else cell) or b""
