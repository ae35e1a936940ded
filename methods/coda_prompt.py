"""CODA-Prompt (Smith et al., CVPR 2023)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from cilbench.methods import Protocol, Range, Task, register
from cilbench.methods.core.stages import Part
from cilbench.methods.parts.heads import TaskHeads
from cilbench.methods.parts.prompting import PromptConfig, PromptMethod
from cilbench.methods.parts.recipes import adam_on_vit, released_for_vit
from cilbench.methods.parts.vit import encode


class CodaPromptConfig(PromptConfig):
    blocks: PositiveInt = 5
    """The first blocks, which get prefixes."""
    components: PositiveInt = 100
    """For each of them after the last task. Every task adds an equal share, and at least one."""
    length: PositiveInt = 4
    """Keys, and as many values, in a prefix."""


class Components(nn.ParameterList):
    """For each task, blocks x count x size."""

    def joined(self) -> Tensor:
        return torch.cat(list(self), dim=1)

    def add_orthogonal(self, blocks: int, count: int, size: int) -> None:
        """Gaussian draws, each less its projection on every earlier one, at length 1."""
        earlier = F.normalize(self.joined(), dim=2) if len(self) else torch.empty(blocks, 0, size)
        for draw in torch.randn(count, blocks, 1, size):
            earlier = torch.cat([earlier, F.normalize(draw - draw @ earlier.mT @ earlier, dim=2)], dim=1)
        self.append(earlier[:, -count:].clone())


@register("coda-prompt")
class CodaPrompt(PromptMethod[CodaPromptConfig]):
    """A frozen ViT, with prefixes that each image mixes from all tasks' components (Smith et al., CVPR 2023)."""

    title = "CODA-Prompt"
    tunable = {"components": Range(20, 500), "length": Range(2, 20)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> CodaPromptConfig:
        cifar, imagenet_r = ({"learn": adam_on_vit(epochs, 0.001, 128, "quarter-cosine")} for epochs in (20, 50))
        return CodaPromptConfig(**released_for_vit("published", protocol, cifar, imagenet_r))

    def build(self) -> None:
        super().build()
        self.need_blocks(self.config.blocks)
        self.keys, self.masks, self.prefixes = Components(), Components(), Components()
        self.head = TaskHeads(self.feature_dim)

    def grow(self, task: Task) -> None:
        super().grow(task)
        config, count = self.config, max(1, self.config.components // len(self.protocol.tasks))
        for components, rows in ((self.keys, 1), (self.masks, 1), (self.prefixes, 2 * config.length)):
            components.add_orthogonal(config.blocks, count, rows * self.feature_dim)

    def learners(self) -> list[Part]:
        return [self.keys[-1], self.masks[-1], self.prefixes[-1]]

    def mixed_prefixes(self, queries: Tensor) -> Tensor:
        """blocks x N x 2 x length x width. A component's weight is the cosine between its key and the masked query."""
        keys, masks = F.normalize(self.keys.joined(), dim=2), self.masks.joined()
        weights = queries @ (masks * keys).mT * (queries.square() @ masks.square().mT).clamp(min=1e-24).rsqrt()
        return (weights @ self.prefixes.joined()).unflatten(2, (2, self.config.length, -1))

    def prompted(self, tokens: Tensor, queries: Tensor) -> Tensor:
        return encode(self.backbone, tokens, prefixes=self.mixed_prefixes(queries).unbind())
