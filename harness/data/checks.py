"""What can be wrong with data that decodes: pixels that are nearly black, and test images that are trained on."""

import logging

import numpy as np

from cilbench.data.source import Source
from cilbench.data.store import Store
from cilbench.protocols.errors import UsageError

log = logging.getLogger(__name__)

MOST_IN_BOTH = 0.05
"""As a share of the test images."""
_BLACK, _DARK = 32, 64


def check_pixels(source: Source, store: Store) -> None:
    for name, split, images in (("training", source.train, store.train), ("test", source.test, store.test)):
        assert images.brightest is not None
        if (top := images.brightest.max()) <= _BLACK:
            raise UsageError(
                f"the {name} images are nearly black: no pixel is above {top} of 255 (see {split.name_of(0)}). If they "
                "use part of their range, as 12 bits in a 16-bit file do, scale them to all of it"
            )
        dark = np.flatnonzero(images.brightest <= _DARK)
        if len(dark) > len(split) / 100:
            example = split.name_of(int(dark[0]))
            log.warning("%d of the %s images are nearly black, such as %s; check their range", len(dark), name, example)


def count_in_both(source: Source, store: Store, refuses: bool = True) -> int:
    """The test images whose pixels are also a training image's."""
    assert store.train.marks is not None and store.test.marks is not None
    leaked = np.flatnonzero(np.isin(store.test.marks, store.train.marks))
    if len(leaked):
        twins = [(row, int((store.train.marks == store.test.marks[row]).argmax())) for row in leaked[:3].tolist()]
        pairs = "; ".join(
            f"test {source.test.name_of(row)} is training {source.train.name_of(twin)}" for row, twin in twins
        )
        message = f"{len(leaked):,} of the {len(source.test):,} test images are in both splits ({pairs})"
        is_too_many = len(leaked) > MOST_IN_BOTH * len(source.test)
        if is_too_many and refuses:
            raise UsageError(f"{message}; the limit is {MOST_IN_BOTH:.0%}, so remove the copies")
        log.warning("%s%s", message, f"; `run` refuses more than {MOST_IN_BOTH:.0%}" * is_too_many)
    return len(leaked)
