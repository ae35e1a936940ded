"""Turns rows of a stored split into normalised batches on the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
import torchvision.transforms.v2.functional as TF
from torch import Tensor
from torchvision.transforms import InterpolationMode

from cilbench.data.augment import augmented
from cilbench.data.crops import central_crop, random_boxes, training_crop
from cilbench.data.store import Images
from cilbench.methods.core.stages import Batch
from cilbench.protocols.datasets import Colour
from cilbench.protocols.protocol import Protocol

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")

_CHUNK_PIXELS = {"cpu": 2**21, "cuda": 2**25}
"""Pixels augmented at once: enough that every operation's group is large, and on a CPU few enough for its cache."""
_PLAIN_BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**21}


class Feed:
    """A split, labelled by position in the class order."""

    def __init__(self, images: Images, order: Sequence[int], protocol: Protocol, device: torch.device) -> None:
        self.images, self.protocol, self.device = images, protocol, device
        self.labels = np.argsort(order)[images.labels]
        self.distortions = protocol.facts.augmentations[protocol.augment]
        self._resident: Tensor | None = None
        fits = device.type == "cuda" and 3 * images.shapes.prod(1).sum() < torch.cuda.mem_get_info(device)[0] / 4
        if fits and protocol.has_small_images:
            self._resident = torch.tensor(images.stacked(), device=device)

    def rows_of(self, first_class: int, end_class: int) -> np.ndarray:
        """The rows of a range of classes, class by class."""
        rows = np.flatnonzero((self.labels >= first_class) & (self.labels < end_class))
        return rows[np.argsort(self.labels[rows], kind="stable")]

    def rows_by_class(self, first_class: int, end_class: int) -> list[np.ndarray]:
        rows = self.rows_of(first_class, end_class)
        return np.split(rows, np.searchsorted(self.labels[rows], range(first_class + 1, end_class)))

    def plain(self, rows: np.ndarray) -> Iterator[Tensor]:
        """The images as they are tested, in the order given."""
        size = max(8, _PLAIN_BATCH_PIXELS[self.device.type] // self.protocol.input_side**2)
        for images in self._ahead(self._load, np.split(rows, range(size, len(rows), size))):
            yield normalised(images.to(self.device), self.protocol)

    def augmented(self, rows: np.ndarray, batch_size: int, seed: Sequence[int], skip: int = 0) -> Iterator[Batch]:
        """Batches of the rows in the order given. Skipping some leaves the others exactly as they would have been."""
        edges = batch_edges(len(rows), batch_size)
        per_chunk = max(1, _CHUNK_PIXELS[self.device.type] // (batch_size * self.protocol.side**2))

        def load(first: int) -> tuple[int, np.random.Generator, Tensor]:
            rng = np.random.default_rng([*seed, first])
            return first, rng, self._load(rows[edges[first] : edges[first : first + per_chunk + 1][-1]], rng)

        for first, rng, loaded in self._ahead(load, range(skip - skip % per_chunk, len(edges) - 1, per_chunk)):
            images = augmented(loaded.to(self.device), self.distortions, rng)
            labels = torch.from_numpy(self.labels[rows[edges[first] : edges[first] + len(images)]]).to(self.device)
            for start, end in pairwise(edges[max(first, skip) : first + per_chunk + 1]):
                within = slice(start - edges[first], end - edges[first])
                yield Batch(normalised(images[within], self.protocol), labels[within])

    def _load(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        """N x 3 x side x side bytes. Large images are cropped at random if there is a generator."""
        images, protocol = self.images, self.protocol
        if self._resident is not None:
            return self._resident[torch.from_numpy(rows).to(self.device)].permute(0, 3, 1, 2)
        if protocol.has_small_images:
            return torch.from_numpy(images.stacked(rows)).permute(0, 3, 1, 2)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            if rng is None:
                return torch.stack(list(pool.map(lambda row: central_crop(images[row], protocol), rows)))
            boxes = random_boxes(images.shapes[rows], protocol.facts.smallest_crop, rng)
            crops = pool.map(lambda row, box: training_crop(images[row], box, protocol.side), rows, boxes)
            return torch.stack(list(crops))

    def _ahead(self, load: Callable[[Item], Loaded], items: Iterable[Item]) -> Iterator[Loaded]:
        """Keeps the host one item ahead of a GPU. A CPU has no idle cores to do that with."""
        if self.device.type == "cpu" or self._resident is not None:
            yield from map(load, items)
            return
        yield from prefetched(load, items)


def prefetched(load: Callable[[Item], Loaded], items: Iterable[Item]) -> Iterator[Loaded]:
    with ThreadPoolExecutor(1) as pool:
        pending = None
        for item in items:
            ready, pending = pending, pool.submit(load, item)
            if ready:
                yield ready.result()
        if pending:
            yield pending.result()


def batch_edges(count: int, batch_size: int) -> list[int]:
    """A last batch of one image joins the one before it: BatchNorm and pair losses need two."""
    return [*range(0, max(1, count - 1), batch_size), count]


def normalised(images: Tensor, protocol: Protocol) -> Tensor:
    """Bytes at the protocol's side, as the network's input."""
    if protocol.pretrained and protocol.input_side != protocol.side:
        images = TF.resize(images, [protocol.input_side] * 2, InterpolationMode(protocol.pretrained.interpolation))
    scale, shift = _normalisation(protocol.mean, protocol.std, images.device)
    return (images * scale).add_(shift).contiguous(memory_format=torch.channels_last)


@cache
def _normalisation(mean: Colour, std: Colour, device: torch.device) -> tuple[Tensor, Tensor]:
    means, deviations = torch.tensor([mean, std], device=device).view(2, 3, 1, 1)
    return 1 / (255 * deviations), -means / deviations
