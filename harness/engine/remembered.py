"""A method's features, with those of its `fixed_parts` computed once for each test image."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cilbench.data.feed import Feed
from cilbench.engine.passes import Features, extract
from cilbench.engine.tensors import state_digest, tensor_digest
from cilbench.methods import Method


class RememberedFeatures:
    """An output is filed under a hash of the weights that made it, so a part that does change is only slower."""

    def __init__(self, method: Method[Any], test: Feed, of_backbone: Mapping[str, Features] | None = None) -> None:
        """`of_backbone` gives the outputs of `method.backbone` on either split, while it has that hash."""
        self.method, self.test, self.of_backbone = method, test, of_backbone or {}
        self.known: dict[tuple[int, str], list[Tensor]] = {}
        """By a part's place and hash, its output on each task's test images."""

    @torch.no_grad()
    def __call__(self, feed: Feed, rows: np.ndarray) -> Tensor:
        method, hashed = self.method, cache(tensor_digest)  # the parts may share a backbone
        parts = {(place, state_digest(part, hashed)): part for place, part in enumerate(method.fixed_parts())}
        if not parts:
            return extract(method, method.features, feed, rows)
        self.known = {key: self.known.get(key, []) for key in parts}
        outputs = [self._output(part, key, feed, rows) for key, part in parts.items()]
        features: Callable[..., Tensor] = method.eval().features
        found, done = [], 0
        for images in feed.plain(rows):
            found.append(features(images, *(output[done : done + len(images)] for output in outputs)))
            done += len(images)
        return torch.cat(found)

    def _output(self, part: nn.Module, key: tuple[int, str], feed: Feed, rows: np.ndarray) -> Tensor:
        if part is getattr(self.method, "backbone", None) and key[1] in self.of_backbone:
            return self.of_backbone[key[1]](feed, rows)
        if feed is not self.test:  # a later task does not come back to these
            return extract(self.method, part, feed, rows)
        # Task by task, so that a resumed run, which starts with nothing, forms the same batches. The test reads all.
        known, tasks = self.known[key], self.method.protocol.tasks[: self.method.task.index + 1]
        for task in tasks[len(known) :]:
            own = feed.rows_of(task.old_classes, task.classes)
            known.append(extract(self.method, part, feed, own) if len(own) else torch.empty(0, device=feed.device))
        return torch.cat(known)
