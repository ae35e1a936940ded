"""Ray and Slurm. They schedule and retry; a retried job continues from its checkpoint on shared storage."""

import logging
import os
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from cilbench.launch.one_run import record_failure
from cilbench.launch.our_code import workers_path
from cilbench.launch.worker import work
from cilbench.planning.job import Job
from cilbench.planning.options import Experiment
from cilbench.protocols.errors import Failure, Stopped, UsageError
from cilbench.records.record import Record

log = logging.getLogger(__name__)

_RETRIES = 100
_SLURM_DEFAULTS = {"job-name": "cilbench", "time": "1440"}
_CORES_PER_GPU = 4


def on_ray(jobs: Sequence[Job], experiment: Experiment) -> list[Record]:
    import ray

    is_ours = not ray.is_initialized()
    if is_ours:
        try:
            ray.init(address="auto", logging_level=logging.WARNING)  # RAY_ADDRESS, else the one started on this machine
        except ConnectionError:
            raise UsageError("found no Ray cluster: set RAY_ADDRESS, or start one with `ray start --head`") from None
    try:
        gpus = int(jobs[0].device == "cuda")
        if gpus and not ray.cluster_resources().get("GPU"):
            log.warning("the Ray cluster has no GPU yet; the runs wait for one")
        code = {"env_vars": {"PYTHONPATH": workers_path(experiment.folder)}}
        most = max(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["Alive"])
        cores = min(_CORES_PER_GPU, most) if gpus else 1  # large images are cropped on the host
        remote = ray.remote(num_cpus=cores, num_gpus=gpus, max_retries=_RETRIES, runtime_env=code)(_work_until_stopped)
        limit = experiment.jobs or len(jobs)
        handles: list[Any] = []
        for job in jobs:
            if len(handles) >= limit:
                ray.wait(handles, num_returns=len(handles) - limit + 1)
            handles.append(remote.remote(job))
        return [_outcome(job, ray.get, handle) for job, handle in zip(jobs, handles, strict=True)]
    finally:
        if is_ours:
            ray.shutdown()


def on_slurm(jobs: Sequence[Job], experiment: Experiment) -> list[Record]:
    import submitit

    class Requeued(submitit.helpers.Checkpointable):
        """Submitit puts such a job back in the queue when it is pre-empted or out of time."""

        def __call__(self, job: Job) -> Record:
            return _work_until_stopped(job)

    wants = {"gres": "gpu:1", "cpus-per-task": _CORES_PER_GPU} if jobs[0].device == "cuda" else {}
    options = _SLURM_DEFAULTS | wants | {name.replace("_", "-"): value for name, value in experiment.slurm.items()}
    try:
        executor = submitit.SlurmExecutor(experiment.folder / "slurm", max_num_timeout=_RETRIES)
        executor.update_parameters(
            setup=[f"export PYTHONPATH={shlex.quote(workers_path(experiment.folder))}"],
            array_parallelism=experiment.jobs or len(jobs),
            additional_parameters={name.replace("-", "_"): value for name, value in options.items()}
            | {"requeue": True},
        )
        handles = executor.map_array(Requeued(), jobs)
    except (RuntimeError, OSError) as error:
        raise Failure(f"Slurm did not take the jobs: {error}") from None
    log.info("submitted to Slurm as job %s; the logs are in %s", handles[0].job_id.split("_")[0], executor.folder)
    try:
        return [_outcome(job, submitit.Job.result, handle) for job, handle in zip(jobs, handles, strict=True)]
    except BaseException:
        for handle in handles:
            handle.cancel(check=False)
        raise


def _work_until_stopped(job: Job) -> Record:
    try:
        return work(job)
    except Stopped as stop:
        # The run is saved. Dying, not raising, is what makes a scheduler try it again.
        os._exit(128 + stop.signal_number)


def _outcome(job: Job, wait: Callable[[Any], Record], handle: Any) -> Record:
    try:
        return wait(handle)
    except Exception as error:
        return record_failure(job, f"{type(error).__name__}: {error}")
