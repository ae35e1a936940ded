"""Where jobs run: in this process, in processes of their own, or on a cluster."""

import logging
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch
from filelock import Timeout

from cilbench.launch.clusters import on_ray, on_slurm
from cilbench.launch.one_run import execute
from cilbench.launch.processes import in_processes
from cilbench.planning.job import Job
from cilbench.planning.options import Experiment
from cilbench.planning.plans import Plan
from cilbench.protocols.errors import UsageError
from cilbench.records.record import Record
from cilbench.reuse.methods import IN_MEMORY

log = logging.getLogger(__name__)

Executor = Callable[[Sequence[Job], Experiment], list[Record]]

_CLUSTERS = {"ray": (on_ray, "ray"), "slurm": (on_slurm, "submitit")}


def executor_for(plans: Sequence[Plan]) -> Executor:
    experiment = plans[0].experiment
    if experiment.executor == "local" and experiment.jobs in (None, 1):
        return in_this_process
    for plan in plans:
        if plan.method.entry == IN_MEMORY:
            raise UsageError(f"other processes cannot import '{plan.reference}': pass it as path/to/file.py:Class")
    if experiment.executor == "local":
        return in_processes
    executor, package = _CLUSTERS[experiment.executor]
    if not find_spec(package):
        raise UsageError(f"--executor {experiment.executor} needs an extra: pip install {package}")
    return executor


def in_this_process(jobs: Sequence[Job], experiment: Experiment) -> list[Record]:
    records, taken = list[Record](), list[Job]()
    for at, job in enumerate(jobs):
        if _gpu_is_lost(records, job):
            log.warning("an error has left this process without its GPU, so each further run gets a process of its own")
            return records + in_processes([*jobs[at:], *taken], experiment)
        try:
            records.append(execute(job, allow_bar=True, wait=False))
        except Timeout:
            log.info("another command is running %s", job.setup.label)
            taken.append(job)
    return records + [execute(job, allow_bar=True) for job in taken]


def _gpu_is_lost(records: Sequence[Record], job: Job) -> bool:
    """After a device-side assert, every CUDA call in the process fails."""
    if job.device == "cuda" and any(record.status == "failed" for record in records):
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return True
    return False
