"""One run, from a job description to a record on disk."""

import logging
import traceback

import numpy as np
import torch
from filelock import FileLock

from cilbench.engine.checkpoints import CHECKPOINT_FILE
from cilbench.engine.device import describe_environment, running_on
from cilbench.engine.growth import build
from cilbench.engine.job import Job
from cilbench.engine.learner import Learner
from cilbench.engine.progress import showing_progress
from cilbench.engine.tensors import save_tensors
from cilbench.files import replacing, write_text
from cilbench.methods.registry import find_method
from cilbench.reporting.records import Record, read_record

log = logging.getLogger(__name__)

MODEL_FILE = "model.pt"
ERROR_FILE = "error.txt"


def execute(job: Job, allow_bar: bool = False, wait: bool = True) -> Record:
    """Do the run, or continue it, unless it is finished. A failure is recorded and returned, not raised.

    If another process is at it, wait for that, or without `wait` raise `filelock.Timeout`.
    """
    with FileLock(job.folder / "run.lock", timeout=-1 if wait else 0):
        if record := job.finished_record():
            return record
        try:
            return _learn(job, allow_bar)
        except Exception as error:
            return record_failure(job, f"{type(error).__name__}: {error}", traceback.format_exc())


def record_failure(job: Job, cause: str, details: str = "") -> Record:
    record = read_record(job.folder) or job.new_record()
    if record.status == "finished":
        return record
    record = record.model_copy(update={"status": "failed", "error": cause.strip().partition("\n")[0]})
    log.error("%s failed: %s", job.setup.label, record.error)
    try:
        record.save(job.folder)
        write_text(job.folder / ERROR_FILE, details or cause)
    except OSError as error:
        log.warning("the failure could not be recorded: %s", error)
    return record


def _learn(job: Job, allow_bar: bool) -> Record:
    setup, folder, device = job.setup, job.folder, torch.device(job.device)
    for leftover in (*folder.glob("*.partial"), folder / ERROR_FILE):
        leftover.unlink(missing_ok=True)
    with running_on(device, setup.protocol), showing_progress(setup.label, job.work, allow_bar) as progress:
        record = job.new_record().model_copy(
            update={"environment": describe_environment(device) | {"compile": job.compile}}
        )
        write_text(folder / "config.toml", job.config_toml)
        record.save(folder)
        kind = find_method(job.method_reference)
        config = kind.defaults_on(setup.protocol).overridden(setup.method.settings, kind.name)
        method = build(kind, config, setup.protocol, device, setup.seed)
        learner = Learner(method, job)
        with learner.checkpoints.catching_signals():
            learner.learn(progress)
            _save_outputs(job, learner)
            record = record.finished(learner.results)
            record.save(folder)  # last: once it says finished, everything beside it is whole
            (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
    return record


def _save_outputs(job: Job, learner: Learner) -> None:
    rows = learner.test.rows_of(0, job.setup.protocol.classes)
    arrays = {name: labels.numpy() for name, labels in learner.predictions.items()}
    with replacing(job.folder / "predictions.npz") as file:
        np.savez_compressed(file, allow_pickle=False, labels=learner.test.labels[rows], rows=rows, **arrays)
    model = {"reference": job.method_reference, "method": learner.method.state_dict(), "means": learner.class_means}
    save_tensors(job.folder / MODEL_FILE, model)
