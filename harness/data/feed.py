"""Turns rows of a stored split into normalised batches on the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torchvision.transforms.v2.functional as TF
from torch import Tensor
from torchvision.transforms import InterpolationMode

from cilbench.data.augment import augmented
from cilbench.data.crops import central_crop, random_boxes, training_crop
from cilbench.data.resident import ResidentImages
from cilbench.data.store import Images
from cilbench.data.transfer import on_device, staged
from cilbench.methods.core.stages import Batch
from cilbench.protocols.datasets import Colour
from cilbench.protocols.protocol import Protocol

_CHUNK_PIXELS = {"cpu": 2**21, "gpu": 2**25}
"""Pixels augmented at once: enough that every operation's group is large, and on a CPU few enough for its cache."""
_PLAIN_BATCH_PIXELS = {"cpu": 2**17, "gpu": 2**21}
_LEFT_FOR_TRAINING = 2**34
"""Bytes of a GPU that large images never take."""


class Epoch(NamedTuple):
    rows: np.ndarray
    seed: Sequence[int]
    skip: int = 0
    """Batches at its start that are already done."""


class _Chunk(NamedTuple):
    """Images that are augmented together."""

    rows: np.ndarray
    rng: np.random.Generator
    edges: list[int]
    """Those of its batches that are wanted."""


def _chunks(epoch: Epoch, batch_size: int, per_chunk: int) -> Iterator[_Chunk]:
    edges = batch_edges(len(epoch.rows), batch_size)
    for first in range(epoch.skip - epoch.skip % per_chunk, len(edges) - 1, per_chunk):
        own = edges[first : first + per_chunk + 1]
        wanted = [edge - own[0] for edge in own[max(0, epoch.skip - first) :]]
        yield _Chunk(epoch.rows[own[0] : own[-1]], np.random.default_rng([*epoch.seed, first]), wanted)


class Feed:
    """A split, labelled by position in the class order."""

    def __init__(self, images: Images, order: Sequence[int], protocol: Protocol, device: torch.device) -> None:
        self.images, self.protocol, self.device = images, protocol, device
        self.labels = np.argsort(order)[images.labels]
        self.distortions = protocol.distortions
        self._processor = "cpu" if device.type == "cpu" else "gpu"
        self.plain_batch_size = max(8, _PLAIN_BATCH_PIXELS[self._processor] // protocol.input_side**2)
        self._large: ResidentImages | None = None
        self._resident: Tensor | None = None
        fits = device.type == "cuda" and 3 * images.shapes.prod(1).sum() < torch.cuda.mem_get_info(device)[0] / 4
        if fits and not protocol.crops_images:
            self._resident = torch.tensor(images.stacked(), device=device)

    def expect(self, rows: np.ndarray) -> None:
        """These rows are about to be read for many epochs. Large images move to the device, if there is room."""
        if not self.protocol.crops_images or (self._large and self._large.holds(rows)):
            return
        self._large = None
        if 3 * self.images.shapes[rows].prod(1).sum() <= room_for_large_images(self.device):
            self._large = ResidentImages(self.images, rows, self.device)

    def rows_of(self, first_class: int, end_class: int) -> np.ndarray:
        """The rows of a range of classes, class by class."""
        rows = np.flatnonzero((self.labels >= first_class) & (self.labels < end_class))
        return rows[np.argsort(self.labels[rows], kind="stable")]

    def rows_by_class(self, first_class: int, end_class: int) -> list[np.ndarray]:
        rows = self.rows_of(first_class, end_class)
        return np.split(rows, np.searchsorted(self.labels[rows], range(first_class + 1, end_class)))

    def plain(self, rows: np.ndarray) -> Iterator[Tensor]:
        """The images as they are tested, in the order given."""
        size = self.plain_batch_size
        for images in self._ahead(self._staged, np.split(rows, range(size, len(rows), size))):
            yield normalised(images.to(self.device, non_blocking=True), self.protocol)

    def augmented(self, rows: np.ndarray, batch_size: int, seed: Sequence[int], skip: int = 0) -> Iterator[Batch]:
        """Batches of the rows in the order given. Skipping some leaves the others exactly as they would have been."""
        return (batch for _, batch in self.epochs([Epoch(rows, seed, skip)], batch_size))

    def epochs(self, epochs: Iterable[Epoch], batch_size: int) -> Iterator[tuple[np.ndarray, Batch]]:
        """Their batches with their rows, from one producer, which loads an epoch's start during the one before."""
        per_chunk = max(1, _CHUNK_PIXELS[self._processor] // (batch_size * self.protocol.augmented_side**2))
        chunks = (chunk for epoch in epochs for chunk in _chunks(epoch, batch_size, per_chunk))
        # What is on the device already needs no other thread.
        each = map if self._large else self._ahead
        for chunk, loaded in each(lambda chunk: (chunk, self._staged(chunk.rows, chunk.rng)), chunks):
            images = augmented(loaded.to(self.device, non_blocking=True), self.distortions, chunk.rng)
            labels = on_device(self.labels[chunk.rows], self.device)
            for start, end in pairwise(chunk.edges):
                yield chunk.rows[start:end], Batch(normalised(images[start:end], self.protocol), labels[start:end])

    def _staged(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        return staged(self._load(rows, rng), self.device)

    def _load(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        """N x 3 x side x side bytes. Large images are cropped at random if there is a generator."""
        images, protocol = self.images, self.protocol
        if self._resident is not None:
            return self._resident[on_device(rows, self.device)].permute(0, 3, 1, 2)
        if not protocol.crops_images:
            return torch.from_numpy(images.stacked(rows)).permute(0, 3, 1, 2)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            if rng is None:
                return torch.stack(list(pool.map(lambda row: central_crop(images[row], protocol), rows)))
            boxes = random_boxes(images.shapes[rows], protocol.smallest_crop, rng)
            if self._large and self._large.holds(rows):
                return self._large.crops(rows, boxes, protocol.input_side)
            crops = pool.map(lambda row, box: training_crop(images[row], box, protocol.input_side), rows, boxes)
            return torch.stack(list(crops))

    def _ahead[Item, Loaded](self, load: Callable[[Item], Loaded], items: Iterable[Item]) -> Iterator[Loaded]:
        """Keeps the host one item ahead of a GPU. A CPU has no idle cores to do that with."""
        if self.device.type == "cpu" or self._resident is not None:
            yield from map(load, items)
            return
        yield from prefetched(load, items)


def room_for_large_images(device: torch.device) -> int:
    """By the GPU's size and not by what is free, so that the same hardware always crops in the same way."""
    if device.type != "cuda":
        return 0
    return (torch.cuda.get_device_properties(device).total_memory - _LEFT_FOR_TRAINING) // 4


def prefetched[Item, Loaded](load: Callable[[Item], Loaded], items: Iterable[Item]) -> Iterator[Loaded]:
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
    if protocol.pretrained and protocol.input_side != protocol.augmented_side:
        images = TF.resize(images, [protocol.input_side] * 2, InterpolationMode(protocol.pretrained.interpolation))
    scale, shift = _normalisation(protocol.mean, protocol.std, images.device)
    return (images * scale).add_(shift).contiguous(memory_format=torch.channels_last)


@cache
def _normalisation(mean: Colour, std: Colour, device: torch.device) -> tuple[Tensor, Tensor]:
    means, deviations = torch.tensor([mean, std], device=device).view(2, 3, 1, 1)
    return 1 / (255 * deviations), -means / deviations
