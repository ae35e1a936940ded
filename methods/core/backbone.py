"""A feature extractor: images in, one float32 vector each out."""

import torch
from torch import Tensor, nn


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
        if not self.mixed_precision:
            return self.layers(images)
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.layers(images).float()
