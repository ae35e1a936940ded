"""Learning to Prompt (Wang et al., CVPR 2022), in LAMDA-PILOT's form."""

from typing import Self

import torch
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from cilbench.methods import Protocol, Range, register
from cilbench.methods.core.stages import Part
from cilbench.methods.parts.heads import TaskHeads, uniform
from cilbench.methods.parts.prompting import PromptConfig, PromptMethod, cosines
from cilbench.methods.parts.recipes import adam_on_vit, released_for_vit
from cilbench.methods.parts.vit import encode


class L2pConfig(PromptConfig):
    pool: PositiveInt = 10
    """Prompts to choose from."""
    length: PositiveInt = 5
    """Tokens in a prompt."""
    chosen: PositiveInt = 5
    """Prompts that an image gets."""
    key_weight: NonNegativeFloat = 0.1
    """Weight of the pull between the queries and the chosen keys."""

    @model_validator(mode="after")
    def _chooses_from_the_pool(self) -> Self:
        if self.chosen > self.pool:
            raise ValueError(f"{self.chosen} prompts cannot be chosen from a pool of {self.pool}")
        return self


@register("l2p")
class L2p(PromptMethod[L2pConfig]):
    """A frozen ViT, and a pool of prompts from which an image takes the nearest (Wang et al., CVPR 2022)."""

    title = "L2P"
    tunable = {"key_weight": Range(0.03, 3)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> L2pConfig:
        cifar, imagenet_r = (
            {"learn": adam_on_vit(epochs, 0.001875, size, "constant")} for epochs, size in ((5, 16), (10, 32))
        )
        return L2pConfig(**released_for_vit("LAMDA-PILOT's", protocol, cifar, imagenet_r))

    def build(self) -> None:
        super().build()
        self.prompts = nn.Parameter(uniform(self.config.pool, self.config.length, self.feature_dim, bound=1))
        self.keys = nn.Parameter(uniform(self.config.pool, self.feature_dim, bound=1))
        self.head = TaskHeads(self.feature_dim, deviation=0.02)

    def learners(self) -> list[Part]:
        return [self.prompts, self.keys]

    def nearest(self, queries: Tensor) -> Tensor:
        return cosines(queries, self.keys).topk(self.config.chosen).indices

    def prompted(self, tokens: Tensor, queries: Tensor) -> Tensor:
        return encode(self.backbone, tokens, prompts=self.prompts[self.nearest(queries)].flatten(1, 2))

    def prompted_in_training(self, tokens: Tensor, queries: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The batch votes, and all of its images get the winners."""
        votes = (self.nearest(queries)[..., None] == torch.arange(len(self.keys), device=queries.device)).sum((0, 1))
        winners = votes.topk(self.config.chosen).indices
        prompts = self.prompts[winners].flatten(0, 1).expand(len(tokens), -1, -1)
        pull = cosines(queries, self.keys[winners]).sum(1).mean()
        return encode(self.backbone, tokens, prompts=prompts), {"keys": -self.config.key_weight * pull}
