"""The contract that every method must keep, as one call for an author's own tests: `check(MyMethod)`."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilbench.data.feed import Feed
from cilbench.data.store import Images
from cilbench.engine.conditions import Conditions
from cilbench.engine.growth import build, grow
from cilbench.engine.loop import TaskLoop
from cilbench.engine.process import running_on
from cilbench.methods import Method, MethodConfig, Protocol
from cilbench.methods.core.registry import MethodType
from cilbench.methods.core.roles import Role, with_roles
from cilbench.methods.parts.backbones import TOY_VIT
from cilbench.planning.forecast import TaskForecast, forecast
from cilbench.protocols.datasets import custom_dataset
from cilbench.protocols.memory import ExemplarRule
from cilbench.protocols.schedule import Schedule
from cilbench.records.record import TaskResult
from cilbench.reuse.first_tasks import unsaved_state

__all__ = ["BrokenContract", "check"]

_CPU = torch.device("cpu")
_BATCH_SIZE, _EPOCHS, _RESUMES = 8, 2, 5
_SCHEDULES = {
    "tasks of 3, 2 and 1 classes": ("custom_b3_inc2", (6, 6, 5, 6, 5, 7)),  # 17 images leave a last batch of one
    "one class a task": ("custom_b0_inc1", (4, 1, 3)),
    "classes of one and two images": ("custom_b3_inc3", (9, 1, 9, 2, 1, 9)),
}


class BrokenContract(AssertionError):
    """The method's figures could not be trusted."""


def check(
    method: MethodType, settings: Mapping[str, Any] | None = None, backbone: str | None = None, side: int = 8
) -> None:
    """Trains the method briefly on a few made-up images, and raises `BrokenContract` for the first rule that it breaks.

    `settings` are the method's own, without its name in front. Nothing is written to disk.
    """
    backbone = backbone or (TOY_VIT if method.needs_vit else "resnet8")
    trials = {name: _Trial.of(method, settings or {}, backbone, side, *each) for name, each in _SCHEDULES.items()}
    main = next(iter(trials.values()))
    with running_on(_CPU, main.protocol):
        for name, trial in trials.items():
            _check_forecast(trial, name)
        stops: list[bytes] = []
        finished = main.run(on_stop=lambda loop: stops.append(_saved(loop)))
        expected = _scores(finished)
        _check_state(main, finished)
        _check_batches(finished)
        _need(torch.equal(_scores(main.run()), expected), "two runs with one seed differ: draw from torch's generator")
        for state in stops[len(stops) // _RESUMES // 2 + 1 :: max(1, len(stops) // _RESUMES)]:
            resumed = _scores(main.run(state=state))
            _need(
                torch.equal(resumed, expected), "a resumed run differs: keep what is learnt in parameters and buffers"
            )
        _check_leaks(main, expected)


@dataclass(frozen=True)
class _Trial:
    kind: MethodType
    config: MethodConfig
    protocol: Protocol
    sizes: Sequence[int]
    test_label_shift: int = 0

    @classmethod
    def of(
        cls, kind: MethodType, settings: Mapping[str, Any], backbone: str, side: int, name: str, sizes: Sequence[int]
    ) -> "_Trial":
        rule = ExemplarRule(count=3, per="class") if kind.keeps == "exemplars" else None
        standard = Protocol.standard(Schedule.parse(name), custom_dataset(len(sizes), side, 0, 0))
        protocol = standard.model_copy(update={"backbone": backbone, "exemplars": rule})
        config = kind.defaults_on(protocol)
        small = {f"{recipe}.batch_size": _BATCH_SIZE for recipe in config.recipes()}
        return cls(kind, config.overridden({**small, **settings}, kind.name), protocol, sizes)

    def forecast(self) -> list[TaskForecast]:
        return forecast(self.kind, self.config, self.protocol, self.sizes)

    def run(
        self,
        state: bytes | None = None,
        on_stop: Callable[[TaskLoop], None] = lambda _: None,
        after_task: Callable[[TaskLoop], None] = lambda _: None,
    ) -> TaskLoop:
        longest = max(
            (stage.recipe.epochs for task in self.forecast() for stage in task.stages if stage.recipe), default=1
        )
        conditions, classes = Conditions(0, _CPU, epochs_scale=_EPOCHS / longest), range(len(self.sizes))
        splits = self._images(self.sizes, 0), self._images([2] * len(classes), self.test_label_shift)
        train, test = (Feed(images, classes, self.protocol, _CPU) for images in splits)
        loop = TaskLoop(build(self.kind, self.config, self.protocol, conditions), train, test, conditions)
        if state:
            loop.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
        loop.run(_Watcher(lambda: on_stop(loop), lambda: after_task(loop)))
        return loop

    def _images(self, sizes: Sequence[int], label_shift: int) -> Images:
        """Noise about one colour for each class."""
        labels, side = np.repeat(np.arange(len(sizes)), sizes), self.protocol.side
        colours = np.random.default_rng(0).integers(40, 215, (len(sizes), 1, 1, 3))
        pixels = colours[labels] + np.random.default_rng(sizes).integers(-40, 40, (len(labels), side, side, 3))
        return Images(pixels.astype(np.uint8).flatten(), np.full((len(labels), 2), side), np.roll(labels, label_shift))


@dataclass(frozen=True)
class _Watcher:
    on_stop: Callable[[], None]
    after_task: Callable[[], None]

    def stepped(self, images: float, stage: str, epochs: int, losses: dict[str, float] | None) -> None: ...

    def could_stop(self) -> None:
        self.on_stop()

    def ended_task(self, result: TaskResult) -> None:
        self.after_task()


def _check_forecast(trial: _Trial, schedule: str) -> None:
    try:
        planned, done = trial.forecast(), trial.run().history.tasks
    except Exception as error:
        raise BrokenContract(f"it fails on {schedule}: {error}") from error
    is_as_planned = [task.footprint for task in done] == [task.footprint for task in planned]
    _need(is_as_planned, f"on {schedule}, it holds more or less than was forecast: only `grow` may change shapes")


def _check_state(trial: _Trial, finished: TaskLoop) -> None:
    fresh = build(trial.kind, trial.config, trial.protocol, finished.conditions)
    for task in trial.protocol.tasks:
        grow(fresh, task, finished.conditions)
    fresh.load_state_dict(finished.method.state_dict())
    trained, loaded = unsaved_state(finished.method), unsaved_state(fresh.eval())
    # Addresses differ between any two objects.
    names = {name.lstrip(".") for name, _ in trained.items() ^ loaded.items() if " at 0x" not in trained.get(name, "")}
    _need(not names, f"{', '.join(sorted(names))} is neither saved nor charged: make it a parameter or a buffer")


@torch.no_grad()
def _check_batches(finished: TaskLoop) -> None:
    images = _test_images(finished)
    together, alone = finished.method(images), torch.cat([finished.method(image[None]) for image in images])
    is_close = (together - alone).abs().max() <= 1e-3 * together.abs().max()
    _need(bool(is_close), "an image's scores depend on the other images in its batch")


def _check_leaks(trial: _Trial, expected: Tensor) -> None:
    relabelled = replace(trial, test_label_shift=3).run()
    _need(torch.equal(_scores(relabelled), expected), "the test labels change what it learns")
    if trial.kind.keeps != "all images":
        forgetful = trial.run(after_task=_spoil_unpaid_images)
        _need(torch.equal(_scores(forgetful), expected), "it reads old images that are not among its exemplars")
    emptied = trial.run(after_task=lambda loop: _empty_uncharged_parts(loop.method))
    _need(torch.equal(_scores(emptied), expected), "a teacher or training-only part outlives its task, uncharged")


def _spoil_unpaid_images(loop: TaskLoop) -> None:
    unpaid = np.setdiff1d(loop.train.rows_of(0, loop.method.task.classes), np.concatenate(loop.exemplars.rows))
    for row in unpaid:
        loop.train.images[row][:] = 255 - loop.train.images[row]


def _empty_uncharged_parts(method: Method[Any]) -> None:
    tensors: dict[bool, set[Tensor]] = {True: set(), False: set()}
    for module, role in with_roles(method):
        tensors[role in (Role.PREDICTS, Role.AUXILIARY)] |= {*module.parameters(False), *module.buffers(False)}
    for tensor in tensors[False] - tensors[True]:
        tensor.detach().zero_()


def _test_images(loop: TaskLoop) -> Tensor:
    return torch.cat(list(loop.test.plain(np.arange(len(loop.test.labels)))))


@torch.no_grad()
def _scores(loop: TaskLoop) -> Tensor:
    return loop.method.eval()(_test_images(loop))


def _saved(loop: TaskLoop) -> bytes:
    torch.save(loop.state_dict(), file := io.BytesIO())
    return file.getvalue()


def _need(holds: bool, problem: str) -> None:
    if not holds:
        raise BrokenContract(problem)
