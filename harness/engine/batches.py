"""All that each step of a stage is given. It follows from the step's position, so a stage can go on from any."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from cilbench.data.feed import Epoch, Feed, batch_edges
from cilbench.data.transfer import on_device
from cilbench.engine.device import seed_torch
from cilbench.engine.kept import KeptValues
from cilbench.methods import Batch, Drawn, Method, Pool, Recipe, Train

_SHUFFLE, _AUGMENT, _SECOND_VIEW, _DRAW, _AUGMENT_REPLAY, _MAKE = range(1, 7)


@dataclass(frozen=True)
class Reading:
    """What a stage may read."""

    feed: Feed
    rows: np.ndarray
    replayed_rows: np.ndarray | None = None
    kept: KeptValues | None = None


class Batches:
    def __init__(self, stage: Train, recipe: Recipe, reading: Reading, seed: Sequence[int]) -> None:
        self.stage, self.recipe, self.feed, self.kept, self.seed = stage, recipe, reading.feed, reading.kept, seed
        self.rows = _at_least_two(reading.rows)
        self.replayed_rows = _at_least_two(self.rows[:0] if reading.replayed_rows is None else reading.replayed_rows)
        self.sizes: list[int] = np.diff(batch_edges(len(self.rows), recipe.batch_size)).tolist()
        """Of an epoch's batches."""

    def since(self, step: int) -> Iterator[Batch]:
        data = self.stage.data
        return self._made_by(data, step) if isinstance(data, Drawn) else self._images(step)

    def _made_by(self, drawn: Drawn, step: int) -> Iterator[Batch]:
        first, done = divmod(step, len(self.sizes))
        for epoch in range(first, self.recipe.epochs):
            seed_torch(self.feed.device, *self.seed, epoch, _MAKE)
            with torch.no_grad():
                inputs, labels = drawn.draw()
            if not len(inputs) == len(labels) == drawn.count:
                counts = f"{len(inputs)} inputs and {len(labels)} labels, not {drawn.count}"
                raise ValueError(f"stage '{self.stage.name}' drew {counts}")
            for rows in on_device(self._shuffled(epoch), self.feed.device).split(self.sizes)[done * (epoch == first) :]:
                yield Batch(inputs[rows], labels[rows], epoch=labels.new_full((), epoch))

    def _images(self, step: int) -> Iterator[Batch]:
        """What a step has written to `kept` is stored when the next batch is asked for."""
        self.feed.expect(np.concatenate([self.rows, self.replayed_rows]))
        size, replay = self.recipe.batch_size, self.stage.replay
        main = self._stream(step, self._shuffled, size, _AUGMENT)
        views = self._stream(step, self._shuffled, size, _SECOND_VIEW)
        replays = replay.count if replay and len(self.replayed_rows) else 0
        replayed = self._stream(step, self._replayed, self._replay_size, _AUGMENT_REPLAY, replays)
        epochs = torch.arange(self.recipe.epochs, device=self.feed.device)
        for number, (rows, batch) in enumerate(main, start=step):
            yield batch._replace(
                epoch=epochs[number // len(self.sizes)],
                second_view=next(views)[1].images if self.stage.two_views else None,
                replayed=tuple(each for _, each in islice(replayed, replays)),
            )
            if self.kept and batch.kept is not None:
                self.kept.write(rows, batch.kept)

    def _stream(
        self, step: int, rows_in: Callable[[int], np.ndarray], size: int, purpose: int, per_step: int = 1
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        first, done = divmod(step, len(self.sizes))
        epochs = (
            Epoch(rows_in(epoch), [*self.seed, epoch, purpose], per_step * done * (epoch == first))
            for epoch in range(first, self.recipe.epochs)
        )
        for rows, batch in self.feed.epochs(epochs, size):
            yield rows, batch._replace(kept=self.kept.read(rows)) if self.kept else batch

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([*self.seed, epoch, _SHUFFLE]).permutation(self.rows)

    @property
    def _replay_size(self) -> int:
        return min(self.stage.replay.size, len(self.replayed_rows)) if self.stage.replay else 0

    def _replayed(self, epoch: int) -> np.ndarray:
        """An epoch's replayed batches, end to end."""
        assert self.stage.replay
        rng, count = np.random.default_rng([*self.seed, epoch, _DRAW]), self.stage.replay.count * len(self.sizes)
        return np.concatenate([rng.choice(self.replayed_rows, self._replay_size, replace=False) for _ in range(count)])


def _at_least_two(rows: np.ndarray) -> np.ndarray:
    """BatchNorm needs two images: here, two views of one."""
    return rows.repeat(2) if len(rows) == 1 else rows


def random_batch(method: Method[Any], stage: Train, size: int, device: torch.device | str) -> Batch:
    """Noise in the shape of what the stage's steps get, with its classes."""
    task, side, replay = method.task, method.protocol.input_side, stage.replay

    def images(count: int) -> torch.Tensor:
        return torch.randn(count, side, side, 3, device=device).permute(0, 3, 1, 2)

    def noise(pool: Pool, count: int) -> Batch:
        lowest = task.old_classes if pool is Pool.NEW or method.keeps == "no images" else 0
        labels = torch.randint(
            lowest, task.old_classes if pool is Pool.EXEMPLARS else task.classes, (count,), device=device
        )
        kept = torch.randn(count, method.kept_per_image, device=device) if method.kept_per_image else None
        return Batch(images(count), labels, kept)

    epoch = torch.ones((), dtype=torch.long, device=device)
    if isinstance(stage.data, Drawn):
        rows = torch.randint(stage.data.count, (size,), device=device)
        inputs, labels = stage.data.draw()
        return Batch(inputs[rows].detach(), labels[rows], epoch=epoch)
    batch = noise(stage.data, size)._replace(epoch=epoch)
    if replay and not (replay.pool is Pool.EXEMPLARS and task.is_first):
        batch = batch._replace(replayed=tuple(noise(replay.pool, replay.size) for _ in range(replay.count)))
    return batch._replace(second_view=images(size)) if stage.two_views else batch
