"""The accuracy measures of class-incremental learning, all in percent."""

from collections.abc import Sequence
from statistics import fmean

from cilbench.protocols.values import Value


class Accuracy(Value):
    """One classifier's results after one task, on all classes seen and with no task label."""

    top1: float
    top5: float | None
    old: float | None
    new: float
    by_task: tuple[float, ...]
    task_known: float | None = None
    """Top-1 if each image is given its task, and chooses among that task's classes alone."""


class Summary(Value):
    last: float
    avg: float
    forgetting: float | None
    backward_transfer: float | None


def summarise(curve: Sequence[Accuracy]) -> Summary:
    final = curve[-1].by_task
    earlier = range(len(curve) - 1)
    drops = [max(after.by_task[task] for after in curve[task:-1]) - final[task] for task in earlier]
    transfers = [final[task] - curve[task].by_task[task] for task in earlier]
    return Summary(
        last=curve[-1].top1,
        avg=fmean(after.top1 for after in curve),
        forgetting=fmean(drops) if drops else None,
        backward_transfer=fmean(transfers) if transfers else None,
    )
