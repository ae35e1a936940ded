"""Scores a method on the test images. Nothing here flows back into training."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cilbench.engine.herding import unit
from cilbench.methods import Method, Task
from cilbench.protocols.errors import Diverged
from cilbench.protocols.metrics import Accuracy

_ROWS_AT_ONCE = 1024
_SAMPLE_CLASSES, _SAMPLE_IMAGES, _SAMPLE_DIRECTIONS = 10, 60, 50


class Score(NamedTuple):
    accuracy: Accuracy
    predictions: Tensor


def evaluate(method: Method[Any], features: Tensor, labels: np.ndarray, class_means: Tensor | None) -> dict[str, Score]:
    """By the method's own `head`, and by `nme` if there are class means."""
    classifiers: dict[str, Callable[[Tensor], Tensor]] = {"head": method.classify}
    if class_means is not None:
        classifiers["nme"] = lambda rows: nearest_mean(rows, class_means)
    tasks, scores = method.protocol.tasks[: method.task.index + 1], {}
    bounds = [(task.old_classes, task.classes) for task in tasks for _ in range(task.new_classes)]
    own_task = torch.from_numpy(np.array(bounds)[labels]).to(features.device)
    for name, classify in classifiers.items():
        ranked, within_task = best_classes(classify, features, method.task.classes, own_task)
        known = {"task_known": float(100 * (within_task == labels).mean())}
        predictions = torch.from_numpy(ranked[:, 0].astype(np.int16))
        scores[name] = Score(accuracy(ranked, labels, tasks).model_copy(update=known), predictions)
    return scores


def nearest_mean(features: Tensor, class_means: Tensor) -> Tensor:
    """Cosine similarity: among unit vectors the most similar is the nearest."""
    return unit(features) @ class_means.T


@torch.no_grad()
def best_classes(
    classify: Callable[[Tensor], Tensor], features: Tensor, classes: int, own_task: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """The five best classes of each row, best first, and the best between the two bounds of its `own_task`."""
    ranked, within_task, columns = [], [], torch.arange(classes, device=features.device)
    for rows, bounds in zip(features.split(_ROWS_AT_ONCE), own_task.split(_ROWS_AT_ONCE), strict=True):
        scores = classify(rows)
        if scores.shape != (len(rows), classes):
            raise ValueError(f"classify returned shape {tuple(scores.shape)} for {len(rows)} images, {classes} classes")
        if not scores.isfinite().all():
            raise Diverged("the classifier's scores are not finite")
        ranked.append(scores.topk(min(5, classes), dim=1).indices)
        outside = (columns < bounds[:, :1]) | (columns >= bounds[:, 1:])
        within_task.append(scores.masked_fill(outside, -torch.inf).argmax(1))
    return torch.cat(ranked).cpu().numpy(), torch.cat(within_task).cpu().numpy()


def accuracy(ranked: np.ndarray, labels: np.ndarray, tasks: Sequence[Task]) -> Accuracy:
    """`tasks` are those learnt so far."""
    correct = ranked[:, 0] == labels

    def within(first_class: int, end_class: int) -> float:
        return float(100 * correct[(labels >= first_class) & (labels < end_class)].mean())

    newest = tasks[-1]
    return Accuracy(
        top1=within(0, newest.classes),
        top5=float(100 * (ranked == labels[:, None]).any(1).mean()) if newest.classes >= 5 else None,
        old=None if newest.is_first else within(0, newest.old_classes),
        new=within(newest.old_classes, newest.classes),
        by_task=tuple(within(task.old_classes, task.classes) for task in tasks),
    )


def feature_sample(features: Tensor, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Enough to draw: some images of the first and the last classes, along their main directions."""
    classes = np.unique(labels)
    shown = np.union1d(classes[: _SAMPLE_CLASSES // 2], classes[-_SAMPLE_CLASSES // 2 :])
    rows = np.concatenate([np.flatnonzero(labels == label)[:_SAMPLE_IMAGES] for label in shown])
    centred = (sample := unit(features[torch.from_numpy(rows)].flatten(1).float().cpu()).nan_to_num()) - sample.mean(0)
    left, values, _ = torch.linalg.svd(centred, full_matrices=False)
    return {"features": (left * values)[:, :_SAMPLE_DIRECTIONS].half().numpy(), "labels": labels[rows]}
