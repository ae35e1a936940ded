"""Takes one method through a protocol, task by task and stage by stage."""

import logging
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilbench.data.feed import Feed
from cilbench.data.store import Store
from cilbench.engine.accounting import footprint, images_held
from cilbench.engine.checkpoints import Checkpoints
from cilbench.engine.device import seed_torch
from cilbench.engine.evaluation import accuracy, best_classes, nearest_mean
from cilbench.engine.exemplars import Exemplars
from cilbench.engine.features import FrozenFeatures, extract
from cilbench.engine.growth import grow
from cilbench.engine.job import Job
from cilbench.engine.progress import Progress
from cilbench.engine.sharing import stage_key
from cilbench.engine.tensors import load_tensors, save_tensors
from cilbench.engine.training import Trainer
from cilbench.methods import Fit, Method, Stage, Task, Train
from cilbench.protocols.errors import Diverged
from cilbench.protocols.schedule import class_order
from cilbench.reporting.journal import Journal
from cilbench.reporting.records import StageResult, TaskResult, headline_curve

log = logging.getLogger(__name__)

_POOL, _STAGE, _FINISH = 3, 4, 5


@dataclass
class StageState:
    """A stage under way."""

    rows: np.ndarray
    losses: list[dict[str, float]] = field(default_factory=list)
    seconds: float = 0
    trainer: dict[str, Any] | None = None
    key: str | None = None
    """Its name among the shared stages."""


class Learner:
    def __init__(self, method: Method[Any], job: Job) -> None:
        self.method, self.job, self.folder = method, job, job.folder
        self.setup = setup = job.setup
        self.device = device = torch.device(job.device)
        store = Store.open(job.store)
        self.protocol, self.tasks = setup.protocol, setup.protocol.tasks
        self.order = class_order(self.protocol.classes, setup.class_order_seed)
        self.train = Feed(store.train, self.order, self.protocol, device)
        self.test = Feed(store.test, self.order, self.protocol, device)
        self.class_sizes: list[int] = np.bincount(self.train.labels).tolist()
        self.exemplars = Exemplars(
            self.protocol.exemplars, partial(extract, method, method.herding_features, self.train)
        )
        self.frozen = FrozenFeatures(setup.precision)
        self.checkpoints = Checkpoints(self.folder)
        self.class_means: Tensor | None = None
        self.results: list[TaskResult] = []
        self.stage_results: list[StageResult] = []
        self.predictions: dict[str, Tensor] = {}
        self.current: StageState | None = None

    def learn(self, progress: Progress) -> None:
        self.progress = progress
        saved = load_tensors(self.checkpoints.path, self.device)
        self.journal = Journal(self.folder, saved["journal_size"] if saved else 0)
        for task in self.tasks:
            grow(self.method, task, self.device, self.setup.precision, self.setup.seed, self.job.weights)
            if saved and task.index < len(saved["results"]):
                continue
            if saved:
                self.restore(saved)
                saved = None
            self.learn_task(task)

    def learn_task(self, task: Task) -> None:
        rows = self.train.rows_of(task.old_classes, task.classes)
        new = np.split(rows, np.cumsum(self.class_sizes[task.old_classes : task.classes - 1], dtype=int))
        for index, stage in list(enumerate(self.method.stages(task)))[len(self.stage_results) :]:
            self.checkpoints.offer(self.state)
            if self.current is None:
                start, rng = time.perf_counter(), np.random.default_rng([self.setup.seed, _POOL, task.index, index])
                self.current = StageState(self.exemplars.pool(stage.data, new, rng))
                self.current.seconds = time.perf_counter() - start
            try:
                self.stage_results.append(self.run_stage(stage, index, self.current))
            except Diverged as error:
                raise Diverged(f"{error} of stage '{stage.name}' in task {task.index + 1}") from None
            self.current = None
        seed_torch(self.device, self.setup.seed, _FINISH, task.index)
        with torch.no_grad():
            self.method.eval().finish(task)

        start = time.perf_counter()
        self.exemplars.update(new, images_held(self.method, self.protocol, self.class_sizes[: task.classes]))
        self.class_means = (
            self.exemplars.class_means(partial(self.features, self.train)) if self.protocol.exemplars else None
        )
        self.evaluate(task, herding_seconds=time.perf_counter() - start)

    def run_stage(self, stage: Stage, index: int, state: StageState) -> StageResult:
        seed, was_shared = (self.setup.seed, _STAGE, self.method.task.index, index), False
        if isinstance(stage, Fit):
            self.fit(stage, state, seed)
        elif self.method.task.is_first:
            was_shared = self.train_once(stage, index, state, seed)
        else:
            self.train_stage(stage, state, seed)
        return StageResult(
            name=stage.name, images=len(state.rows), epochs=len(state.losses), seconds=state.seconds, shared=was_shared
        )

    @torch.no_grad()
    def fit(self, stage: Fit, state: StageState, seed: tuple[int, ...]) -> None:
        start = time.perf_counter()
        seed_torch(self.device, *seed)
        self.method.eval()
        if stage.augmented:
            batches = self.train.augmented(state.rows, 128, seed)
            features = torch.cat([self.method.features(batch.images) for batch in batches])
        else:
            features = self.features(self.train, state.rows)
        stage.fit(features, torch.from_numpy(self.train.labels[state.rows]).to(self.device))
        state.seconds += time.perf_counter() - start

    def train_stage(self, stage: Train, state: StageState, seed: tuple[int, ...]) -> None:
        recipe, task = stage.recipe.scaled(self.setup.epochs_scale), self.method.task
        trainer = Trainer(self.method, stage, recipe, self.train, state.rows, seed, self.job.compile)
        if state.trainer:
            trainer.load_state_dict(state.trainer)
        images_per_step = len(state.rows) / trainer.steps_per_epoch
        self.progress.skip(trainer.steps_done * images_per_step)
        start = time.perf_counter() - state.seconds
        for losses in trainer.steps():
            if losses is not None:
                self.end_epoch(stage, state, losses)
            state.seconds = time.perf_counter() - start
            status = f"task {task.index + 1}/{len(self.tasks)} {stage.name} {len(state.losses)}/{recipe.epochs}"
            self.progress.advance(images_per_step, status, state.losses[-1] if state.losses else {})
            self.checkpoints.offer(lambda: self.state(trainer))

    def train_once(self, stage: Train, index: int, state: StageState, seed: tuple[int, ...]) -> bool:
        """Take the stage's result from another run if there is one, and say so; else train it for the others too."""
        if state.trainer is None:
            recipe = stage.recipe.scaled(self.setup.epochs_scale)
            seed_torch(self.device, *seed)
            size = max(2, min(recipe.batch_size, len(state.rows)))
            batch = next(self.train.augmented(np.resize(state.rows, size), size, seed))
            images = self.train.images.fingerprint, state.rows.tolist(), self.train.labels[state.rows].tolist()
            conditions = self.protocol.model_dump(exclude={"base", "step", "exemplars"}), recipe.model_dump(), seed
            arithmetic = self.setup.precision, self.job.compile, self.device.type == "cpu" and torch.get_num_threads()
            state.key = stage_key(self.method, index, batch, images, conditions, arithmetic)
        if state.key is None:
            self.train_stage(stage, state, seed)
            return False
        path = self.job.out / "first-tasks" / f"{state.key}.pt"
        with self.checkpoints.waiting_for(path.with_suffix(".lock"), self.state):
            if stored := load_tensors(path, self.device):
                self.method.load_state_dict(stored["method"])
                for losses in stored["losses"][len(state.losses) :]:
                    self.end_epoch(stage, state, losses)
                state.seconds = stored["seconds"]
                self.progress.skip(len(state.rows) * len(state.losses))
                return True
            self.train_stage(stage, state, seed)
            save_tensors(path, {"method": self.method.state_dict(), "losses": state.losses, "seconds": state.seconds})
        return False

    def end_epoch(self, stage: Train, state: StageState, losses: dict[str, float]) -> None:
        epoch = sum(done.epochs for done in self.finished_stages()) + len(state.losses)
        self.journal.add(epoch, {f"loss/{stage.name}/{name}": value for name, value in losses.items()})
        state.losses.append(losses)

    def finished_stages(self) -> list[StageResult]:
        return [stage for task in self.results for stage in task.stages] + self.stage_results

    def features(self, feed: Feed, rows: np.ndarray) -> Tensor:
        has_trained = any(stage.epochs for stage in self.finished_stages())
        if self.protocol.pretrained and not has_trained and type(self.method).features is Method.features:
            return self.frozen.of(self.method, feed, rows)
        return extract(self.method, self.method.features, feed, rows)

    def evaluate(self, task: Task, herding_seconds: float) -> None:
        start = time.perf_counter()
        rows = self.test.rows_of(0, task.classes)
        features, labels, means = self.features(self.test, rows), self.test.labels[rows], self.class_means
        ranked = {"head": best_classes(self.method.classify, features, task.classes)}
        if means is not None:
            ranked["nme"] = best_classes(lambda part: nearest_mean(part, means), features, task.classes)
        scores = {name: accuracy(best, labels, self.tasks[: task.index + 1]) for name, best in ranked.items()}
        for name, best in ranked.items():
            self.predictions[f"{name}_{task.index}"] = torch.from_numpy(best[:, 0].astype(np.int16))
        result = TaskResult(
            classes=task.classes,
            head=scores["head"],
            nme=scores.get("nme"),
            footprint=footprint(self.method, sum(self.exemplars.counts)),
            stages=tuple(self.stage_results),
            herding_seconds=herding_seconds,
            evaluation_seconds=time.perf_counter() - start,
        )
        self.results.append(result)
        self.stage_results = []
        (headline,) = headline_curve(self.setup, [result])
        parts = {f"accuracy/{name}": getattr(headline, name) for name in ("top5", "old", "new")}
        parts |= {f"accuracy/{name}": score.top1 for name, score in scores.items()}
        self.journal.add(task.index, {"accuracy": headline.top1, **parts})
        log.info(
            "%s: task %d/%d, %.2f%% on %d classes",
            *(self.setup.label, task.index + 1, len(self.tasks), headline.top1, task.classes),
        )

    def state(self, trainer: Trainer | None = None) -> dict[str, Any]:
        current = self.current and vars(self.current) | {"rows": torch.tensor(self.current.rows)}
        if current and trainer:
            current["trainer"] = trainer.state_dict()
        return {
            "method": self.method.state_dict(),
            "exemplars": [rows.tolist() for rows in self.exemplars.rows],
            "results": [result.model_dump_json() for result in self.results],
            "stage_results": [result.model_dump_json() for result in self.stage_results],
            "predictions": self.predictions,
            "current": current,
            "journal_size": self.journal.size,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.method.load_state_dict(saved["method"])
        self.exemplars.rows = [np.array(rows, dtype=int) for rows in saved["exemplars"]]
        self.results = [TaskResult.model_validate_json(result) for result in saved["results"]]
        self.stage_results = [StageResult.model_validate_json(result) for result in saved["stage_results"]]
        self.predictions = {name: labels.cpu() for name, labels in saved["predictions"].items()}
        if current := saved["current"]:
            self.current = StageState(**current | {"rows": current["rows"].cpu().numpy()})
        self.progress.skip(sum(stage.images * stage.epochs for stage in self.finished_stages()))
        log.info("%s: continuing in task %d", self.setup.label, len(self.results) + 1)
