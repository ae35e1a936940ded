"""Features of stored images, computed or taken from the cache."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from cilbench.data.feed import Feed
from cilbench.engine.code_digest import modules_digest
from cilbench.engine.tensors import load_tensors, save_tensors, state_digest
from cilbench.files import cache_folder
from cilbench.methods import Method
from cilbench.protocols.values import digest
from cilbench.reporting.records import Precision

log = logging.getLogger(__name__)

_PREPROCESSING = {"dataset", "side", "mean", "std", "backbone", "pretrained"}


@torch.no_grad()
def extract(method: nn.Module, features: Callable[[Tensor], Tensor], feed: Feed, rows: np.ndarray) -> Tensor:
    method.eval()
    return torch.cat([features(images) for images in feed.plain(rows)])


class FrozenFeatures:
    """An untouched pre-trained backbone passes over a split once, for every method, seed and schedule."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.loaded: dict[str, Tensor] = {}

    def of(self, method: Method[Any], feed: Feed, rows: np.ndarray) -> Tensor:
        preprocessing = (
            feed.protocol.model_dump(include=_PREPROCESSING),
            modules_digest("cilbench.data.crops", "cilbench.data.feed"),
        )
        arithmetic = self.precision, feed.device.type
        key = digest(feed.images.fingerprint, state_digest(method.backbone), preprocessing, arithmetic)[:24]
        if key not in self.loaded:
            path = cache_folder("features") / f"{key}.pt"
            with FileLock(path.with_suffix(".lock")):
                stored = load_tensors(path, torch.device("cpu"))
                if stored is None:
                    log.info("extracting the features of %s images, once", f"{len(feed.labels):,}")
                    stored = {"features": extract(method, method.backbone, feed, np.arange(len(feed.labels))).cpu()}
                    save_tensors(path, stored)
            self.loaded[key] = stored["features"]
        method.eval()
        return self.loaded[key][torch.from_numpy(rows)].to(feed.device)
