"""Runs a timm ViT with prompts, prefixes, adapters or LoRA.

It walks the model's own modules and takes the additions as arguments, so one unchanged ViT serves them all.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.methods.core.backbone import Backbone
from cilbench.protocols.errors import UsageError
from cilbench.protocols.protocol import Protocol

STANDARD_VIT = "timm:vit_base_patch16_224.augreg_in21k"

Addition = Callable[[Tensor], Tensor]


def require_vit(backbone: Backbone, method: str, protocol: Protocol) -> None:
    if not _is_plain_vit(backbone.layers):
        raise UsageError(
            f"{method} needs a plain ViT that is read at its class token, and {protocol.backbone} is not one: "
            f"pass --backbone {STANDARD_VIT}, or another of timm's without registers, gates or further norms"
        )


def _is_plain_vit(vit: Any) -> bool:
    """Whether `embed` and `encode` do all that its own `forward` does."""
    if not hasattr(vit, "cls_token"):  # spares the import
        return False
    from timm.layers import Attention
    from timm.models.vision_transformer import Block, VisionTransformer

    if type(vit) is not VisionTransformer or {type(block) for block in vit.blocks} != {Block}:
        return False
    attention: Any = vit.blocks[0].attn
    unused = [vit.fc_norm, vit.head, *(getattr(attention, name, None) for name in ("q_norm", "k_norm", "norm", "gate"))]
    return (
        (type(attention), vit.global_pool, vit.num_prefix_tokens) == (Attention, "token", 1)
        and vit.pos_embed is not None
        and all(part is None or isinstance(part, nn.Identity) for part in unused)
    )


def blocks_of(backbone: Backbone) -> Sequence[Any]:
    vit: Any = backbone.layers
    return vit.blocks


def embed(backbone: Backbone, images: Tensor) -> Tensor:
    """The class token and the patches, with their positions: N x tokens x width. Several passes can share it."""
    vit: Any = backbone.layers
    patches = backbone.run(vit.patch_embed, images).flatten(1, -2)
    first = (vit.cls_token + _class_position(vit)).expand(len(images), -1, -1)
    return torch.cat([first, patches + vit.pos_embed[:, -patches.shape[1] :]], dim=1)


def _class_position(vit: Any) -> Tensor | float:
    return 0.0 if vit.no_embed_class else vit.pos_embed[:, :1]


def encode(
    backbone: Backbone,
    tokens: Tensor,
    prompts: Tensor | None = None,
    prefixes: Sequence[Tensor] = (),
    adapters: Sequence[Addition] | nn.ModuleList = (),
    lora: Sequence[Addition] | nn.ModuleList = (),
) -> Tensor:
    """The features: the class token after the last norm or, with `prompts` (N x length x width), their mean there.

    The other three hold one addition for each block, from the first on, and may end early:
    a prefix is N x 2 x length x width, or 2 x length x width for all: keys and values that go before the block's own;
    an adapter maps what the block's MLP half reads to what is added to the block's output;
    a LoRA maps what its attention reads to what is added to the keys and the values, side by side.
    """
    vit: Any = backbone.layers
    read = slice(0, 1)
    if prompts is not None:
        tokens, read = torch.cat([prompts + _class_position(vit), tokens], dim=1), slice(0, prompts.shape[1])

    def walk(tokens: Tensor) -> Tensor:
        tokens = vit.norm_pre(tokens)
        steps: list[Any] = list(zip_longest(vit.blocks, prefixes, adapters, lora))
        for step in steps[:-1]:
            tokens = _through(tokens, slice(None), *step)
        return vit.norm(_through(tokens, read, *steps[-1])).mean(1)

    return backbone.run(walk, tokens)


def _through(
    tokens: Tensor,
    wanted: slice,
    block: Any,
    prefix: Tensor | None = None,
    adapter: Addition | None = None,
    lora: Addition | None = None,
) -> Tensor:
    """One block's output for the wanted tokens. The others only lend it their keys and values."""
    attention, normed = block.attn, block.norm1(tokens)
    queries, keys, values = attention.qkv(normed).chunk(3, dim=2)
    if lora is not None:
        to_keys, to_values = lora(normed).chunk(2, dim=2)
        keys, values = keys + to_keys, values + to_values
    if prefix is not None:
        first_keys, first_values = prefix.to(keys.dtype).expand(len(keys), -1, -1, -1).unbind(1)
        keys, values = torch.cat([first_keys, keys], dim=1), torch.cat([first_values, values], dim=1)
    by_head = (
        part.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for part in (queries[:, wanted], keys, values)
    )
    attended = _attend(*by_head).transpose(1, 2).flatten(2)
    tokens = tokens[:, wanted] + block.ls1(attention.proj(attended))
    added = block.ls2(block.mlp(block.norm2(tokens)))
    return tokens + (added if adapter is None else added + adapter(tokens))


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    if queries.is_cpu and queries.dtype == torch.bfloat16:  # there the fused kernel takes twice as long
        return (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(-1) @ values
    return F.scaled_dot_product_attention(queries, keys, values)
