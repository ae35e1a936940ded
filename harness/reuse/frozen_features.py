"""An untouched pre-trained backbone passes over a split once, for every method, seed and schedule."""

import logging
from typing import Any

import numpy as np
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


class FrozenFeatures:
    """The outputs of `method.backbone`, for as long as it has the weights that it has now."""

    def __init__(self, method: Method[Any], setup: Setup) -> None:
        self.method, self.loaded = method, dict[str, Tensor]()
        outside = setup.method.entry and (setup.method.code, setup.method.settings)  # it may have wrapped the backbone
        preprocessing = setup.protocol.model_dump(include=_PREPROCESSING)
        self.weights = state_digest(method.backbone)
        self.network = self.weights, our_digest(*_CODE), outside, preprocessing, setup.precision

    def __call__(self, feed: Feed, rows: np.ndarray) -> Tensor:
        key = digest(feed.images.fingerprint, self.network, feed.device.type)[:24]
        if key not in self.loaded:
            path = cache_folder("features") / f"{key}.pt"
            if (stored := load_tensors(path)) is None:
                with filling(path):
                    if (stored := load_tensors(path)) is None:
                        log.info("extracting the features of %s images, once", f"{len(feed.labels):,}")
                        every_row = np.arange(len(feed.labels))
                        stored = {"features": extract(self.method, self.method.backbone, feed, every_row).cpu()}
                        save_tensors(path, stored)
            self.loaded[key] = stored["features"]
        self.method.eval()
        return self.loaded[key][rows].to(feed.device)
