"""The backbones that a protocol can name."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.methods.core.backbone import Backbone
from cilbench.protocols.datasets import SMALL_SIDE
from cilbench.protocols.errors import unknown
from cilbench.protocols.protocol import Protocol

TIMM = "timm:"
TOY_VIT = "vit-toy"
"""A ViT of random weights, small enough to try code on in seconds."""


class Branches(nn.ModuleList):
    """One backbone per task, side by side."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([branch(images) for branch in self], dim=1)


class ConvNorm(nn.Module):
    """A convolution and its BatchNorm, which in eval mode fold into one pass over the activations."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, maps: Tensor) -> Tensor:
        conv, norm = self.conv, self.norm
        # Folding rescales every weight, which repays only where there are far more activations than weights.
        # On a GPU it never does: the bias is added in a pass of its own there.
        if norm.training or not maps.is_cpu or maps.numel() < 8 * conv.weight.numel():
            return norm(conv(maps))
        return F.conv2d(maps, *self.folded(conv, norm), conv.stride, conv.padding)

    @staticmethod
    def folded(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
        """The weight and the bias of one convolution that does both."""
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        return conv.weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale


class ZeroPadShortcut(nn.Module):
    """The parameter-free shortcut of the CIFAR ResNets: every second pixel, and zeros for the added channels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = outputs - inputs

    def forward(self, maps: Tensor) -> Tensor:
        pixels = maps.permute(0, 2, 3, 1)  # sliced in this order, the gradient is channels-last too
        return F.pad(pixels[:, ::2, ::2], (0, self.added)).permute(0, 3, 1, 2)


Shortcut = Callable[[int, int], nn.Module]


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, shortcut: Shortcut) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs, stride=1 if inputs == outputs else 2)
        self.second = ConvNorm(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else shortcut(inputs, outputs)
        self.ends_in_relu = True

    def forward(self, maps: Tensor) -> Tensor:
        total = self.second(self.first(maps).relu_()).add_(self.shortcut(maps))
        return total.relu_() if self.ends_in_relu else total


class ResNet(nn.Sequential):
    stage_ends: Sequence[int] = ()
    """The place of each stage's last layer."""

    def with_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        output, maps = images, []
        for place, layer in enumerate(self):
            output = layer(output)
            if place in self.stage_ends:
                maps.append(output)
        return output, maps


def _resnet(stem: Sequence[nn.Module], widths: Sequence[int], depths: Sequence[int], shortcut: Shortcut) -> Backbone:
    outputs = [width for width, depth in zip(widths, depths, strict=True) for _ in range(depth)]
    blocks = [BasicBlock(*pair, shortcut) for pair in zip([widths[0], *outputs], outputs, strict=False)]
    trunk, last = [*stem, *blocks[: -depths[-1]]], nn.Sequential(*blocks[-depths[-1] :])
    layers = ResNet(*trunk, last, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    layers.stage_ends = [*(len(stem) + end - 1 for end in accumulate(depths[:-1])), len(trunk)]
    return Backbone(layers, widths[-1], str(len(trunk)))


def _narrow_resnet(side: int, blocks: int) -> Backbone:
    return _resnet([ConvNorm(3, 16), nn.ReLU(inplace=True)], (16, 32, 64), (blocks,) * 3, ZeroPadShortcut)


def _wide_resnet(side: int, depths: Sequence[int], fine: bool = False) -> Backbone:
    large = side > SMALL_SIDE
    stem = [ConvNorm(3, 64, 7, 2) if large and not fine else ConvNorm(3, 64), nn.ReLU(inplace=True)]
    if large:
        stem.append(nn.MaxPool2d(3, 2, 1))
    return _resnet(stem, (64, 128, 256, 512), depths, partial(ConvNorm, kernel=1, stride=2))


BACKBONES: dict[str, Callable[[int], Backbone]] = {
    **{f"resnet{6 * blocks + 2}": partial(_narrow_resnet, blocks=blocks) for blocks in (1, 2, 3, 4, 5)},
    "resnet10": partial(_wide_resnet, depths=(1, 1, 1, 1)),
    "resnet18": partial(_wide_resnet, depths=(2, 2, 2, 2)),
    "resnet18-fine": partial(_wide_resnet, depths=(2, 2, 2, 2), fine=True),
    "resnet34": partial(_wide_resnet, depths=(3, 4, 6, 3)),
}


def _from_timm(name: str) -> Backbone:
    import timm  # an extra

    # Planning is spared the seconds that drawing a large model's weights takes.
    place: dict[str, Any] = {"device": "meta"} if torch.get_default_device().type == "meta" else {}
    with torch.device("cpu"):  # some of its models read tensor values while they are built
        model: Any = timm.create_model(name, pretrained=False, num_classes=0, **place)
    stages = getattr(model, "feature_info", None)
    last_stage = stages[-1]["module"] if stages else ""
    return Backbone(model.to(torch.get_default_device()), model.head_hidden_size, last_stage)


def _toy_vit(side: int) -> Backbone:
    from timm.models import VisionTransformer

    sizes: dict[str, Any] = {"embed_dim": 32, "depth": 6, "num_heads": 2, "mlp_ratio": 2, "num_classes": 0}
    with torch.device("cpu"):  # with timm's usual start, so narrow a network would pass on almost nothing
        model = VisionTransformer(side, side // 4, weight_init="jax", **sizes)
    return Backbone(model.to(torch.get_default_device()), 32, "blocks.5")


def make_backbone(name: str, side: int) -> Backbone:
    if name == TOY_VIT:
        return _toy_vit(side)
    if name.startswith(TIMM):
        return _from_timm(name.removeprefix(TIMM))
    if name not in BACKBONES:
        raise unknown("backbone", name, BACKBONES)
    return BACKBONES[name](side)


def wrapped(network: Callable[[], nn.Module], dim: int, side: int) -> Backbone:
    """The user's own. It may name its last stage in an attribute `last_stage`."""
    with torch.device("cpu"):  # it may read tensor values while it is built
        layers = network()
        if any(map(nn.parameter.is_lazy, layers.parameters())):
            with torch.no_grad():
                layers.eval()(torch.zeros(2, 3, side, side))
    return Backbone(layers.to(torch.get_default_device()), dim, getattr(layers, "last_stage", ""))


def without_last_relu(backbone: Backbone) -> Backbone:
    """So that features may be negative. Any network but our ResNets is left as it is."""
    for block in [module for module in backbone.modules() if isinstance(module, BasicBlock)][-1:]:
        block.ends_in_relu = False
    return backbone


def map_channels(backbone: Backbone, protocol: Protocol) -> list[int]:
    """Of each of `with_maps`'s. In `build`, it refuses a backbone that has none before anything is trained."""
    with torch.no_grad(), evaluating(backbone):
        _, maps = backbone.with_maps(torch.zeros(2, 3, protocol.input_side, protocol.input_side))
    return [each.shape[1] for each in maps]


def set_batch_norm_momentum(network: nn.Module, momentum: float) -> None:
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = momentum


def feature_width(protocol: Protocol) -> int:
    return protocol.own_backbone.dim if protocol.own_backbone else backbone_dim(protocol.backbone, protocol.side)


@cache
def backbone_dim(name: str, side: int) -> int:
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return make_backbone(name, side).dim


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for a while, in the middle of a training step."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True
