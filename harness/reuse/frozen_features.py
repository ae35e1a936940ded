"""An untouched pre-trained backbone passes over a split once, for every method, seed and schedule."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilbench.data.feed import Feed
from cilbench.engine.passes import extract
from cilbench.engine.tensors import load_tensors, save_tensors, state_digest
from cilbench.files import cache_folder, filling
from cilbench.methods import Method
from cilbench.protocols.values import digest
from cilbench.records.record import Setup
from cilbench.reuse.code import our_digest

log = logging.getLogger(__name__)

_PREPROCESSING = {"dataset", "side", "mean", "std", "backbone", "pretrained", "cache_side"}
_CODE = ("cilbench.engine.passes", "cilbench.methods.parts.backbones")
_BATCHES_PER_FILE = 32
"""A pass can take hours on a CPU, so it is saved as it goes."""


class FrozenFeatures:
    """The outputs of `method.backbone`, for as long as it has the weights that it has now."""

    def __init__(self, method: Method[Any], setup: Setup, stop_if_asked: Callable[[], None]) -> None:
        self.method, self.stop_if_asked, self.loaded = method, stop_if_asked, dict[str, Tensor]()
        outside = setup.method.entry and (setup.method.code, setup.method.settings)  # it may have wrapped the backbone
        preprocessing = setup.protocol.model_dump(include=_PREPROCESSING)
        self.weights = state_digest(method.backbone)
        self.network = self.weights, our_digest(*_CODE), outside, preprocessing, setup.precision

    def __call__(self, feed: Feed, rows: np.ndarray) -> Tensor:
        key = digest(feed.images.fingerprint, self.network, feed.device.type)[:24]
        if key not in self.loaded:
            self.loaded[key] = self._of_split(feed, cache_folder("features") / key)
        self.method.eval()
        return self.loaded[key][rows].to(feed.device)

    def _of_split(self, feed: Feed, folder: Path) -> Tensor:
        count, size = len(feed.labels), _BATCHES_PER_FILE * feed.plain_batch_size
        parts = {
            folder / f"{start}+{size}.pt": np.arange(start, min(start + size, count)) for start in range(0, count, size)
        }
        if missing := sum(len(rows) for path, rows in parts.items() if not path.is_file()):
            log.info("extracting the features of %s images, once", f"{missing:,}")
        return torch.cat([self._of_part(feed, rows, path) for path, rows in parts.items()])

    def _of_part(self, feed: Feed, rows: np.ndarray, path: Path) -> Tensor:
        if (stored := load_tensors(path)) is None:
            self.stop_if_asked()
            with filling(path):
                if (stored := load_tensors(path)) is None:
                    stored = {"features": extract(self.method, self.method.backbone, feed, rows).cpu()}
                    save_tensors(path, stored)
        return stored["features"]
