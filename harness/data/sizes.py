"""How large a dataset's images are, from the headers of a sample."""

from collections import Counter

import numpy as np

from cilbench.data.decode import decoded_size, upright_size
from cilbench.data.source import Source, Split
from cilbench.protocols.datasets import LARGE_SIDE

_SAMPLE = 500


def natural_side(source: Source) -> int:
    """That of the size which most images have, up to the usual side for large images."""
    sizes = _sampled_sizes(source.train)
    ((commonest, count),) = Counter(sizes).most_common(1)
    return min(max(commonest), LARGE_SIDE) if 2 * count > len(sizes) else LARGE_SIDE


def decoded_bytes(source: Source, square: int | None, short_side: int | None) -> int:
    sizes = [decoded_size(size, square, short_side) for size in _sampled_sizes(source.train)]
    return round(3 * np.prod(sizes, axis=1).mean() * (len(source.train) + len(source.test)))


def _sampled_sizes(split: Split) -> list[tuple[int, int]]:
    positions = np.unique(np.linspace(0, len(split) - 1, _SAMPLE).round().astype(int))
    return [upright_size(image) for image in split[positions].images]
