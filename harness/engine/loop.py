"""Takes one method through a protocol, task by task and stage by stage."""

import time
import typing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilbench.data.feed import Feed
from cilbench.engine.accounting import footprint, images_held
from cilbench.engine.batches import Reading
from cilbench.engine.conditions import Conditions
from cilbench.engine.costs import held_bytes
from cilbench.engine.device import seed_torch
from cilbench.engine.evaluation import evaluate, feature_sample
from cilbench.engine.exemplars import Exemplars
from cilbench.engine.growth import grow
from cilbench.engine.history import History, StageUnderWay
from cilbench.engine.kept import KeptValues
from cilbench.engine.modes import freeze_only, frozen_names, training
from cilbench.engine.passes import Features, extract, fit, visit
from cilbench.engine.process import release_freed_memory
from cilbench.engine.remembered import RememberedFeatures
from cilbench.engine.shortage import is_out_of_memory, remedy
from cilbench.engine.training import Trainer
from cilbench.methods import Drawn, Fit, Method, Pool, Train, Visit
from cilbench.protocols.errors import Diverged, Failure
from cilbench.records.record import TaskResult

_POOL, _STAGE, _FINISH, _HELD_OUT = 3, 4, 5, 6


class Watcher(typing.Protocol):
    """Is told what happens, and changes nothing."""

    def stepped(self, images: float, stage: str, epochs: int, losses: dict[str, float] | None) -> None:
        """`losses` are the means of the epoch, if the step has ended one."""

    def ended_task(self, result: TaskResult) -> None: ...

    def could_stop(self) -> None:
        """The loop's `state_dict` would now let it go on with the same results."""


class TaskLoop:
    def __init__(self, method: Method[Any], train: Feed, test: Feed, conditions: Conditions) -> None:
        self.method, self.train, self.test, self.conditions = method, train, test, conditions
        self.tasks = method.protocol.tasks
        self.features: Features = RememberedFeatures(method, test)
        self.exemplars = Exemplars(method.protocol.exemplars, partial(extract, method, method.herding_features, train))
        self.kept = KeptValues(method.kept_per_image, conditions.device) if method.kept_per_image else None
        self.class_means: Tensor | None = None
        self.feature_sample: dict[str, np.ndarray] = {}
        self.history = History()
        self._trainer: Trainer | None = None
        self._frozen: list[str] = []
        """What the method had frozen itself when the stage under way began."""
        grow(method, self.tasks[0], conditions)

    def run(self, watcher: Watcher) -> None:
        while len(self.history.tasks) < len(self.tasks):
            self.run_stages(watcher)
            self.end_task()
            release_freed_memory(self.conditions.device)
            watcher.ended_task(self.history.tasks[-1])

    def run_stages(self, watcher: Watcher) -> None:
        """Those of the task under way that are not yet done."""
        self._catch_up()
        self._keep_values_of([*self.exemplars.rows, *self._new_rows()])
        history, task, seed = self.history, self.method.task, self.conditions.seed
        for index, stage in list(enumerate(self.method.stages(task)))[len(history.stages) :]:
            watcher.could_stop()
            start = time.perf_counter()
            if history.current is None:
                rows, replay = self._pool(stage.data, index), stage.replay if isinstance(stage, Train) else None
                history.current = StageUnderWay(rows, self._pool(replay.pool, index) if replay else rows[:0])
            now, position = history.current, (seed, _STAGE, task.index, index)
            start -= now.seconds
            try:
                if isinstance(stage, Fit):
                    now.peak_bytes = fit(self.method, stage, self.train, now.rows, position, self.features)
                elif isinstance(stage, Visit):
                    now.peak_bytes = visit(self.method, stage, Reading(self.train, now.rows, kept=self.kept), position)
                else:
                    self._train(stage, now, position, start, watcher)
            except Diverged as error:
                raise Diverged(f"{error} of stage '{stage.name}' in task {task.index + 1}") from None
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                advice = remedy(self.method.name, self.method.config, stage, self.conditions.precision)
                raise Failure(f"out of memory in stage '{stage.name}' of task {task.index + 1}: {advice}") from error
            history.stages.append(now.result(stage.name, time.perf_counter() - start, held_bytes(self.method)))
            history.current = None

    def _pool(self, pool: Pool | Drawn, stage: int) -> np.ndarray:
        if isinstance(pool, Drawn):
            return np.arange(pool.count)
        seed, task = self.conditions.seed, self.method.task.index
        is_split = pool in (Pool.HELD_OUT, Pool.NOT_HELD_OUT)  # all the stages of a task share it
        rng = np.random.default_rng([seed, _HELD_OUT, task] if is_split else [seed, _POOL, task, stage])
        return self.exemplars.pool(pool, self._new_rows(), rng)

    def _train(self, stage: Train, now: StageUnderWay, seed: tuple[int, ...], start: float, watcher: Watcher) -> None:
        self._frozen, reading = frozen_names(self.method), Reading(self.train, now.rows, now.replayed_rows, self.kept)
        with training(self.method, stage):
            trainer = Trainer(self.method, stage, reading, seed, self.conditions)
            if now.trainer:
                trainer.load_state_dict(now.trainer)
            self._trainer, images = trainer, len(now.rows) / trainer.steps_per_epoch
            for losses in trainer.steps():
                now.seconds, now.images_shown = time.perf_counter() - start, images * trainer.steps_done
                now.epochs, now.peak_bytes = now.epochs + (losses is not None), now.peak_bytes or trainer.peak_bytes
                watcher.stepped(images, stage.name, trainer.recipe.epochs, losses)
                watcher.could_stop()
            self._trainer = None

    def end_task(self) -> None:
        """The method's last word, the exemplars, and the test."""
        method, task, history = self.method, self.method.task, self.history
        seed_torch(self.conditions.device, self.conditions.seed, _FINISH, task.index)
        with torch.no_grad():
            method.eval().finish(task)

        start = time.perf_counter()
        class_sizes = np.bincount(self.train.labels)[: task.classes].tolist()
        self.exemplars.update(self._new_rows(), images_held(method, method.protocol, class_sizes))
        self._keep_values_of(self.exemplars.rows)
        if method.protocol.exemplars:
            self.class_means = self.exemplars.class_means(partial(self.features, self.train))
        herded = time.perf_counter()

        rows = self.test.rows_of(0, task.classes)
        features, labels = self.features(self.test, rows), self.test.labels[rows]
        scores = evaluate(method, features, labels, self.class_means)
        if task == self.tasks[-1]:
            self.feature_sample = feature_sample(features, labels)
        history.predictions |= {f"{name}_{task.index}": score.predictions for name, score in scores.items()}
        result = TaskResult(
            classes=task.classes,
            head=scores["head"].accuracy,
            nme=scores["nme"].accuracy if "nme" in scores else None,
            footprint=footprint(method, sum(self.exemplars.counts)),
            stages=tuple(history.stages),
            herding_seconds=herded - start,
            evaluation_seconds=time.perf_counter() - herded,
        )
        history.tasks, history.stages = [*history.tasks, result], []

    def _keep_values_of(self, classes: list[np.ndarray]) -> None:
        if self.kept:
            self.kept.hold(np.concatenate(classes))

    def _new_rows(self) -> list[np.ndarray]:
        return self.train.rows_by_class(self.method.task.old_classes, self.method.task.classes)

    def _catch_up(self) -> None:
        """Grow the method to the task under way."""
        for task in self.tasks[self.method.task.index + 1 : len(self.history.tasks) + 1]:
            grow(self.method, task, self.conditions)

    def state_dict(self) -> dict[str, Any]:
        if self.history.current and self._trainer:
            self.history.current.trainer = self._trainer.state_dict()
        exemplars = [rows.tolist() for rows in self.exemplars.rows]
        frozen = self._frozen if self._trainer else frozen_names(self.method)
        return {
            "method": self.method.state_dict(),
            "frozen": frozen,
            "exemplars": exemplars,
            "kept": self.kept and self.kept.state_dict(),
            **self.history.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = History.from_state_dict(state)
        self._catch_up()
        self.method.load_state_dict(state["method"])
        freeze_only(self.method, state["frozen"])
        self.exemplars.rows = [np.array(rows, dtype=int) for rows in state["exemplars"]]
        if self.kept:
            self.kept.load_state_dict(state["kept"])
