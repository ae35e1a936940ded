"""What the prompt methods share: the untouched ViT's features are a query that decides an image's prompts."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.methods import Batch, Method, MethodConfig, Recipe, Stage, Task, Train
from cilbench.methods.core.stages import Part
from cilbench.methods.parts.heads import TaskHeads
from cilbench.methods.parts.vit import blocks_of, embed, encode
from cilbench.protocols.errors import UsageError


class PromptConfig(MethodConfig):
    learn: Recipe


class PromptMethod[ConfigT: PromptConfig](Method[ConfigT]):
    keeps = "no images"
    needs_vit = True
    head: TaskHeads

    @abstractmethod
    def learners(self) -> list[Part]:
        """What the task trains, beside its head."""

    @abstractmethod
    def prompted(self, tokens: Tensor, queries: Tensor) -> Tensor:
        """The features at test time, when each image chooses for itself."""

    def prompted_in_training(self, tokens: Tensor, queries: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The features, and any further terms of the loss."""
        return self.prompted(tokens, queries), {}

    def need_blocks(self, count: int) -> None:
        if count > (depth := len(blocks_of(self.backbone))):
            raise UsageError(f"{self.name} is set to prefix {count} blocks, and {self.protocol.backbone} has {depth}")

    def grow(self, task: Task) -> None:
        self.head.add_classes(task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        return [Train("learn", self.loss, self.config.learn, trains=[*self.learners(), self.head[-1]])]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            tokens = embed(self.backbone, batch.images)
            queries = encode(self.backbone, tokens)
        features, terms = self.prompted_in_training(tokens, queries)
        return {"ce": F.cross_entropy(self.head[-1](features), batch.labels - self.task.old_classes), **terms}

    def fixed_parts(self) -> Sequence[nn.Module]:
        return [self.backbone]

    def features(self, images: Tensor, queries: Tensor | None = None) -> Tensor:
        return self.prompted(embed(self.backbone, images), self.backbone(images) if queries is None else queries)


def cosines(queries: Tensor, keys: Tensor) -> Tensor:
    return F.linear(F.normalize(queries, dim=1), F.normalize(keys, dim=1))
