"""Losses that more than one method uses. All have fixed shapes and read nothing back to the host."""

import torch
import torch.nn.functional as F
from torch import Tensor


def distillation(scores: Tensor, teacher_scores: Tensor, temperature: float = 2.0) -> Tensor:
    """Cross-entropy against the teacher's softened scores, over the classes it knows. No factor of T squared."""
    known = teacher_scores.shape[1]
    return F.cross_entropy(scores[:, :known] / temperature, F.softmax(teacher_scores / temperature, dim=1))


@torch.no_grad()
def confusion_weights(scores: Tensor, beta: float) -> Tensor:
    """Between 1 and 2 for each sample: the closer its two best scores, the larger."""
    if scores.shape[1] == 1:
        return torch.ones_like(scores[:, 0])
    best, second = scores.topk(2, dim=1).values.unbind(1)
    return 1 + torch.exp(-beta * (best - second) / (best - scores.amin(1) + 1e-8))


def confusion_reduction(similarity: Tensor, scores: Tensor, labels: Tensor, beta: float) -> Tensor:
    """CREATE's L_CR: a supervised contrastive loss in which row a of `similarity` is anchor a's view of the batch."""
    temperature, base_temperature = 0.1, 0.07
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    logits = similarity / temperature
    logits = (logits - logits.amax(1, keepdim=True).detach()).clamp(min=-95)
    log_probability = logits - logits.masked_fill(itself, -torch.inf).logsumexp(1, keepdim=True)
    positive = (labels[:, None] == labels) & ~itself
    per_anchor = -(log_probability * positive).sum(1) / positive.sum(1).clamp(min=1)
    return temperature / base_temperature * (confusion_weights(scores, beta) * per_anchor).mean() / scores.shape[1]


def new_class_cross_entropy(scores: Tensor, labels: Tensor, old_classes: int) -> Tensor:
    """With the softmax over the new classes alone, so that old ones are not pushed down for being absent."""
    return F.cross_entropy(scores[:, old_classes:], labels - old_classes)


def new_or_old_cross_entropy(scores: Tensor, labels: Tensor, old_classes: int) -> Tensor:
    """DER's auxiliary loss: tell the new classes from each other and from "anything old", which is output 0."""
    return F.cross_entropy(scores, (labels - old_classes + 1).clamp(min=0))


def masked_mean(values: Tensor, chosen: Tensor) -> Tensor:
    """The mean of the chosen values, or 0 if there are none."""
    return (values * chosen).sum() / chosen.sum().clamp(min=1)
