"""Passes over images that take no step."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cilbench.data.feed import Feed
from cilbench.engine.batches import Batches, Reading
from cilbench.engine.costs import peak_bytes
from cilbench.engine.device import seed_torch
from cilbench.engine.modes import tracks_statistics, training
from cilbench.methods.core.backbone import Backbone
from cilbench.methods.core.config import Recipe
from cilbench.methods.core.interface import Method
from cilbench.methods.core.stages import Fit, Train, Visit

Features = Callable[[Feed, np.ndarray], Tensor]
"""The method's features of some rows of a split, as it is tested."""

_AUGMENTED_AT_ONCE = 128


@torch.no_grad()
def extract(method: nn.Module, features: Callable[[Tensor], Tensor], feed: Feed, rows: np.ndarray) -> Tensor:
    method.eval()
    return torch.cat([features(images) for images in feed.plain(rows)])


@torch.no_grad()
def fit(
    method: Method[Any], stage: Fit, feed: Feed, rows: np.ndarray, seed: Sequence[int], plain: Features
) -> int | None:
    """Returns the most memory that the features and the fitting took."""
    seed_torch(feed.device, *seed)
    method.eval()
    if stage.augmented:
        batches = feed.augmented(rows, _AUGMENTED_AT_ONCE, seed)
        features = torch.cat([method.features(batch.images) for batch in batches])
    else:
        features = plain(feed, rows)
    labels = torch.from_numpy(feed.labels[rows]).to(feed.device)
    peak = peak_bytes(lambda: stage.fit(features, labels), feed.device)
    return None if peak is None else features.nbytes + peak


def visit(method: Method[Any], stage: Visit, reading: Reading, seed: Sequence[int]) -> int | None:
    """Returns the most memory that the first batch took."""
    # Its batches and modes are those of one epoch of training.
    epoch = Train(stage.name, lambda _: {}, Recipe(epochs=1, lr=1, batch_size=stage.batch_size))
    statistics = [
        buffer for module in method.modules() if tracks_statistics(module) for buffer in module.buffers(False)
    ]
    before, peak = [buffer.clone() for buffer in statistics], None
    seed_torch(reading.feed.device, *seed)
    with training(method, epoch), torch.set_grad_enabled(stage.gradients):
        if not stage.gradients:
            method.eval()
        for number, batch in enumerate(Batches(epoch, epoch.recipe, reading, seed).since(0)):
            if number:
                stage.visit(batch)
            else:
                peak = peak_bytes(partial(stage.visit, batch), reading.feed.device)
            method.zero_grad()
    for buffer, values in zip(statistics, before, strict=True):
        buffer.copy_(values)
    if stage.then:
        with torch.no_grad():
            stage.then()
    return peak


def uses_protocols_backbone(method: Method[Any], feed: Feed) -> bool:
    """Whether any layer of it runs when the method looks at an image."""
    backbones = [module for module in method.modules() if isinstance(module, Backbone) and module.is_protocols]
    ran: list[nn.Module] = []
    with ExitStack() as hooks:
        for layer in {layer for backbone in backbones for layer in backbone.modules()}:
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: ran.append(module)))
        extract(method, method.features, feed, np.zeros(2, dtype=int))
    return bool(ran)
