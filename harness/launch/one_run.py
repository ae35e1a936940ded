"""One run, from a job to a record on disk."""

import logging
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from cilbench.data.feed import Feed
from cilbench.data.store import Store
from cilbench.engine.checkpoints import Checkpoints
from cilbench.engine.conditions import Conditions
from cilbench.engine.costs import flops_per_image
from cilbench.engine.device import arithmetic, describe_environment, has_bf16
from cilbench.engine.growth import build
from cilbench.engine.loop import TaskLoop
from cilbench.engine.passes import uses_protocols_backbone
from cilbench.engine.process import running_on
from cilbench.engine.remembered import RememberedFeatures
from cilbench.engine.tensors import load_tensors, save_tensors
from cilbench.files import replacing, write_bytes, write_text
from cilbench.launch.logbook import Logbook
from cilbench.launch.progress import showing_progress
from cilbench.planning.job import Job
from cilbench.protocols.errors import Failure
from cilbench.records import folders
from cilbench.records.journal import read_journal
from cilbench.records.record import Record, read_record
from cilbench.reuse.backbones import FixedBackbone
from cilbench.reuse.first_tasks import FIRST_TASKS_FOLDER, first_task_key, unsaved_state
from cilbench.reuse.frozen_features import FrozenFeatures
from cilbench.reuse.methods import explained, load_method

log = logging.getLogger(__name__)


def execute(job: Job, allow_bar: bool = False, wait: bool = True) -> Record:
    """Do the run, or continue it, unless it is finished. A failure is recorded and returned, not raised.

    If another process is at it, wait for that, or without `wait` raise `filelock.Timeout`.
    """
    with FileLock(job.folder / folders.LOCK, timeout=-1 if wait else 0):
        if record := job.finished_record():
            return record
        try:
            return _learn(job, allow_bar)
        except Exception as error:
            return record_failure(job, explained(error), traceback.format_exc())


def record_failure(job: Job, cause: str, details: str = "") -> Record:
    record = read_record(job.folder) or job.new_record()
    if record.status == "finished":
        return record
    record = record.model_copy(update={"status": "failed", "error": cause.strip().partition("\n")[0]})
    log.error("%s failed: %s", job.setup.label, record.error)
    try:
        record.save(job.folder)
        write_text(job.folder / folders.ERROR, details or cause)
    except OSError as error:
        log.warning("the failure could not be recorded: %s", error)
    return record


def _learn(job: Job, allow_bar: bool) -> Record:
    setup, folder = job.setup, job.folder
    conditions = Conditions(setup.seed, torch.device(job.device), setup.precision, job.compile, setup.epochs_scale)
    if (job.device, setup.precision) == ("cuda", "bf16") and not has_bf16():
        raise Failure(f"this GPU ({torch.cuda.get_device_name()}) has no bf16: pass --precision float32")
    with running_on(conditions.device, setup.protocol), showing_progress(setup.label, job.work, allow_bar) as progress:
        saved = load_tensors(folder / folders.CHECKPOINT)
        record = _begin(job, describe_environment(conditions), continues=saved is not None)
        checkpoints = Checkpoints(folder / folders.CHECKPOINT)
        loop = _make_loop(job, conditions, checkpoints)
        # Weights that were begun under other arithmetic are not what the key would say that they are.
        planned = None if record.earlier_environments else job.first_task
        key = planned and first_task_key(planned, loop.method, arithmetic(record.environment))
        logbook = Logbook(loop, setup, checkpoints, progress, saved)
        del saved
        with checkpoints.catching_signals():
            if key and not loop.history.tasks:
                _share_first_task(loop, logbook, job.out / FIRST_TASKS_FOLDER / f"{key}.pt", job.is_forced)
            loop.run(logbook)
            _save_outputs(loop, folder)
            uses_backbone = _if_possible(
                "use of the backbone", lambda: uses_protocols_backbone(loop.method, loop.train)
            )
            flops = _if_possible("FLOPs", lambda: flops_per_image(loop.method, loop.train, loop.class_means))
            record = record.finished(loop.history.tasks, uses_backbone, flops)
            record.save(folder)  # last: once it says finished, everything beside it is whole
            (folder / folders.CHECKPOINT).unlink(missing_ok=True)
    return record


def _begin(job: Job, environment: dict[str, Any], continues: bool) -> Record:
    """Writes what is known before training: the record, the config and the copy of an outside method."""
    folder, changes = job.folder, dict[str, Any](environment=environment)
    for leftover in (*folder.glob("*.partial"), folder / folders.ERROR):
        leftover.unlink(missing_ok=True)
    if continues:
        before = read_record(folder) or job.new_record()
        has_moved = arithmetic(before.environment) != arithmetic(environment)
        earlier = before.earlier_environments + (before.environment,) * has_moved
        changes |= {"started": before.started, "earlier_environments": earlier}
    for name, files in ((folders.CODE, job.files), (folders.BACKBONE_CODE, job.backbone_files)):
        for file in files:
            write_bytes(folder / name / file.relative_path, file.content)
    write_text(folder / folders.CONFIG, job.config_toml)
    record = job.new_record().model_copy(update=changes)
    record.save(folder)
    return record


def _make_loop(job: Job, conditions: Conditions, checkpoints: Checkpoints) -> TaskLoop:
    setup, protocol, store = job.setup, job.setup.protocol, Store.open(job.store)
    kind = load_method(setup.method.name, setup.method.entry, job.files)
    config = kind.defaults_on(protocol).overridden(setup.method.settings, kind.name)
    order = protocol.class_order(setup.class_order_seed)
    train, test = (Feed(images, order, protocol, conditions.device) for images in (store.train, store.test))
    network = (
        FixedBackbone(protocol.own_backbone.entry, job.backbone_files).network() if protocol.own_backbone else None
    )
    loop = TaskLoop(build(kind, config, protocol, conditions, job.weights, network), train, test, conditions)
    if job.has_frozen_features:
        loop.features = FrozenFeatures(loop.method, setup, checkpoints.stop_if_asked)
    elif protocol.pretrained and getattr(loop.method, "backbone", None) in loop.method.fixed_parts():
        cached = FrozenFeatures(loop.method, setup, checkpoints.stop_if_asked)
        loop.features = RememberedFeatures(loop.method, test, {cached.weights: cached})
    return loop


def _share_first_task(loop: TaskLoop, logbook: Logbook, path: Path, is_forced: bool) -> None:
    """Take its stages' result from another run if there is one; else train them for the others too."""
    with logbook.checkpoints.waiting_for(path.with_suffix(".lock"), logbook.state):
        if not is_forced and (stored := load_tensors(path)):
            logbook.adopt(stored)
            return
        before = unsaved_state(loop.method)
        loop.run_stages(logbook)
        if unsaved_state(loop.method) == before:
            save_tensors(path, loop.state_dict() | {"journal": read_journal(logbook.folder)})


def _if_possible[Measured](what: str, measure: Callable[[], Measured]) -> Measured | None:
    """Hooks and counters do not work on every network, which is no reason to lose a finished run."""
    try:
        return measure()
    except Exception as error:
        log.warning("the method's %s could not be measured: %s", what, explained(error))
        return None


def _save_outputs(loop: TaskLoop, folder: Path) -> None:
    rows = loop.test.rows_of(0, loop.method.protocol.classes)
    arrays = {name: labels.numpy() for name, labels in loop.history.predictions.items()}
    with replacing(folder / folders.PREDICTIONS) as file:
        np.savez_compressed(file, allow_pickle=False, labels=loop.test.labels[rows], rows=rows, **arrays)
    with replacing(folder / folders.FEATURES) as file:
        np.savez(file, allow_pickle=False, **loop.feature_sample)
    save_tensors(folder / folders.MODEL, {"method": loop.method.state_dict(), "means": loop.class_means})
