"""Reader for CUB's layout: index files of `id value` lines beside an images/ folder."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from cilbench.data.readers.reading import Reading
from cilbench.data.source import Labelled, Source, files
from cilbench.protocols.errors import UsageError


def cub_index(root: Path, official_split: bool) -> Iterator[Reading]:
    if all((root / name).is_file() for name in ("images.txt", "image_class_labels.txt")):
        yield Reading("CUB's index files", root / "images.txt", partial(_read, root, official_split))


def _read(root: Path, official_split: bool) -> Source:
    paths, class_ids = _index(root / "images.txt"), _index(root / "image_class_labels.txt")
    names = _index(root / "classes.txt")

    def labelled(ids: Collection[int]) -> Labelled:
        return files([root / "images" / paths[image] for image in ids], [int(class_ids[image]) for image in ids])

    try:
        if official_split:
            is_training = _index(root / "train_test_split.txt")
            train, test = ([image for image in paths if is_training[image] == flag] for flag in "10")
            source = Source.of(labelled(train), labelled(test), "official split")
        else:
            source = Source.of(labelled(paths))
        return source.renamed([names[int(class_id)] for class_id in source.class_names])
    except KeyError as missing:
        raise UsageError(f"the index files in {root} disagree: one lacks the id {missing}") from None


def _index(path: Path) -> dict[int, str]:
    """One of CUB's files of `id value` lines."""
    try:
        rows = [line.split(maxsplit=1) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        return {int(key): value.strip() for key, value in rows}
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the index file {path}: {error}") from None
