"""DualPrompt (Wang et al., ECCV 2022), in LAMDA-PILOT's form."""

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from cilbench.methods import Protocol, Range, Task, register
from cilbench.methods.core.stages import Part
from cilbench.methods.parts.heads import TaskHeads, uniform
from cilbench.methods.parts.prompting import PromptConfig, PromptMethod, cosines
from cilbench.methods.parts.recipes import adam_on_vit, released_for_vit
from cilbench.methods.parts.vit import encode


class DualPromptConfig(PromptConfig):
    shared_blocks: NonNegativeInt = 2
    """The first blocks, whose prefixes all tasks share."""
    shared_length: PositiveInt = 5
    """Keys, and as many values, in each of those."""
    task_blocks: PositiveInt = 3
    """The blocks after them, which have a prefix for each task."""
    task_length: PositiveInt = 5
    """Keys, and as many values, in each of those."""
    key_weight: NonNegativeFloat = 0.1
    """Weight of the pull between the queries and the task's key."""


@register("dualprompt")
class DualPrompt(PromptMethod[DualPromptConfig]):
    """A frozen ViT, with shared prefixes and those of the task whose key is nearest (Wang et al., ECCV 2022)."""

    title = "DualPrompt"
    tunable = {"key_weight": Range(0.03, 3), "task_length": Range(2, 20)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> DualPromptConfig:
        cifar, imagenet_r = ({"learn": adam_on_vit(epochs, 0.001, 24, "constant")} for epochs in (5, 10))
        return DualPromptConfig(**released_for_vit("LAMDA-PILOT's", protocol, cifar, imagenet_r))

    def build(self) -> None:
        super().build()
        config = self.config
        self.need_blocks(config.shared_blocks + config.task_blocks)
        self.shared = nn.Parameter(uniform(config.shared_blocks, 2, config.shared_length, self.feature_dim, bound=1))
        self.prefixes, self.keys = nn.ParameterList(), nn.ParameterList()
        self.head = TaskHeads(self.feature_dim, deviation=0.02)

    def grow(self, task: Task) -> None:
        super().grow(task)
        shape = self.config.task_blocks, 2, self.config.task_length, self.feature_dim
        self.prefixes.append(uniform(*shape, bound=1) if task.is_first else self.prefixes[-1].clone())
        self.keys.append(uniform(self.feature_dim, bound=1))

    def learners(self) -> list[Part]:
        return [self.shared, self.prefixes[-1], self.keys[-1]]

    def prompted(self, tokens: Tensor, queries: Tensor) -> Tensor:
        tasks = cosines(queries, torch.stack(list(self.keys))).argmax(1)
        own = torch.stack(list(self.prefixes))[tasks]
        return encode(self.backbone, tokens, prefixes=[*self.shared, *own.unbind(1)])

    def prompted_in_training(self, tokens: Tensor, queries: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        features = encode(self.backbone, tokens, prefixes=[*self.shared, *self.prefixes[-1]])
        return features, {"key": -self.config.key_weight * cosines(queries, self.keys[-1][None]).mean()}
