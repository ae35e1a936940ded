"""FeTrIL (Petit et al., WACV 2023), with PyCIL's SVM."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from cilbench.methods import FromScratch, LinearHead, Protocol, Range, Recipe, Task, register, training_only
from cilbench.methods.parts.frozen import FrozenConfig, FrozenMethod
from cilbench.methods.parts.heads import by_class, with_rows
from cilbench.methods.parts.recipes import unpublished


class FetrilConfig(FrozenConfig):
    source: str = "PyCIL's, for CIFAR-100"
    base: Recipe | None = FromScratch(epochs=200, lr=0.1)
    c: PositiveFloat = 1.0
    """Weight of the SVMs' hinge loss against their norm."""


@register("fetril")
class Fetril(FrozenMethod[FetrilConfig]):
    """A frozen backbone, and SVMs on new classes' features moved to old classes' means (Petit et al., WACV 2023)."""

    title = "FeTrIL"
    frozen_features = True
    tunable = {"c": Range(0.1, 100)}

    @classmethod
    def defaults(cls, protocol: Protocol) -> FetrilConfig:
        if protocol.has_small_images or protocol.pretrained:
            return FetrilConfig(**unpublished("fetril", protocol))
        base = FromScratch(epochs=90, lr=0.1, milestones=(30, 60), weight_decay=1e-4)
        return FetrilConfig(source="the first 90 of the authors' epochs, with a linear head", base=base)

    def build(self) -> None:
        super().build()
        self.means: Tensor = nn.Buffer(torch.empty(0, self.feature_dim))
        self.svms = LinearHead(self.feature_dim).requires_grad_(False)

    def first_head(self, classes: int) -> nn.Module:
        return training_only(LinearHead(self.feature_dim, classes))

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.means = with_rows(self.means, task.new_classes)
        self.svms.add_classes(task.new_classes)

    def fit(self, features: Tensor, labels: Tensor) -> None:
        from sklearn.svm import LinearSVC  # slow to import

        new, old_classes = [own for _, own in by_class(features, labels)], self.task.old_classes
        self.means[old_classes:] = torch.stack([own.mean(0) for own in new])
        if self.task.classes == 1:
            return
        classes = [*self.translated(new), *new]
        points = F.normalize(torch.cat(classes), dim=1).cpu().numpy()
        targets = [label for label, own in enumerate(classes) for _ in range(len(own))]
        found = LinearSVC(C=self.config.c, random_state=0).fit(points, targets)
        for values, ours in ((found.coef_, self.svms.weight), (found.intercept_, self.svms.bias)):
            rows = torch.tensor(values).float()
            ours.copy_(torch.cat([-rows, rows]) if len(classes) == 2 else rows)  # two classes share one SVM

    def translated(self, new: list[Tensor]) -> list[Tensor]:
        """For each old class, the features of the likest new class, moved to its mean."""
        old_means, new_means = self.means.tensor_split([self.task.old_classes])
        likest = (old_means @ F.normalize(new_means, dim=1).T).argmax(1).tolist()
        return [new[other] - new_means[other] + mean for mean, other in zip(old_means, likest, strict=True)]

    def classify(self, features: Tensor) -> Tensor:
        return self.svms(F.normalize(features, dim=1))
