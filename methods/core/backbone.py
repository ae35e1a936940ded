"""A feature extractor: images in, one float32 vector each out."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.protocols.errors import UsageError


class Backbone(nn.Module):
    """Mixed precision stops here, so that heads and losses are float32 without having to ask."""

    def __init__(self, layers: nn.Module, dim: int, last_stage: str = "") -> None:
        """`last_stage` is that stage's path in `layers`."""
        super().__init__()
        self.layers, self.dim, self.last_stage = layers, dim, last_stage
        self.mixed_precision = False
        self.is_protocols = False
        """Whether it is the protocol's network or a copy of that, and not one that a method made up."""

    def forward(self, images: Tensor) -> Tensor:
        return self.run(self.layers, images)

    def run(self, walk: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Any other way through `layers`, in the backbone's precision."""
        with self._precision(inputs):
            output = walk(inputs)
        return self._given(output)

    def with_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The features, and what each stage gave on the way: N x channels x height x width."""
        layers: Any = self.layers
        with self._precision(images):
            if hasattr(layers, "with_maps"):
                features, maps = layers.with_maps(images)
            elif hasattr(layers, "forward_intermediates"):  # timm's, which may list a stem or every block
                last, maps = layers.forward_intermediates(images)
                features, maps = layers.forward_head(last), maps[-4:]
            else:
                raise UsageError("this method needs the backbone's maps: give it a method `with_maps(images)`")
        return self._given(features), [self._given(each) for each in maps]

    def _precision(self, images: Tensor) -> AbstractContextManager[object]:
        return torch.autocast(images.device.type, torch.bfloat16) if self.mixed_precision else nullcontext()

    def _given(self, output: Tensor) -> Tensor:
        return output.float() if self.mixed_precision else output
