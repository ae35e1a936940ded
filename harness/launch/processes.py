"""`--jobs N`: a process per run, so that one that is killed for its memory takes no other with it."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch

from cilbench.launch.one_run import record_failure
from cilbench.launch.our_code import workers_path
from cilbench.planning.job import Job
from cilbench.planning.options import Experiment
from cilbench.records.record import Record, read_record


def in_processes(jobs: Sequence[Job], experiment: Experiment) -> list[Record]:
    environments = slot_environments(min(experiment.jobs or 1, len(jobs)), jobs[0].device)
    code, waiting = {"PYTHONPATH": workers_path(experiment.folder)}, deque(jobs)
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    records = []
    try:
        while waiting or running:
            for slot, environment in enumerate(environments):
                if slot in running and running[slot][1].poll() is not None:
                    records.append(_outcome(*running.pop(slot)))
                if slot not in running and waiting:
                    running[slot] = waiting[0], _start(waiting.popleft(), environment | code)
            time.sleep(0.05)
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.communicate()
    return records


def slot_environments(slots: int, device: str) -> list[dict[str, str]]:
    """Each slot gets an equal share of the cores, and the GPUs are dealt out in turn."""
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // slots))}
    if device != "cuda":
        return [threads] * slots
    # ROCm reads CUDA's variable only if its own is not set.
    is_rocms = torch.version.hip and "HIP_VISIBLE_DEVICES" in os.environ
    variable = "HIP_VISIBLE_DEVICES" if is_rocms else "CUDA_VISIBLE_DEVICES"
    count, visible = torch.cuda.device_count(), os.environ.get(variable)
    gpus = visible.split(",")[:count] if visible else [str(number) for number in range(count)]
    return [threads | {variable: gpus[slot % count]} for slot in range(slots)]


def _start(job: Job, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    # In a session of its own, so that Ctrl-C reaches it once, through us.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "cilbench.launch.worker"],
        stdin=subprocess.PIPE,
        env=os.environ | environment,
        start_new_session=True,
    )
    assert process.stdin
    with suppress(BrokenPipeError):  # it died on start-up, which its exit status will say
        process.stdin.write(job.model_dump_json().encode() + b"\n")
        process.stdin.flush()
    return process


def _outcome(job: Job, process: subprocess.Popen[bytes]) -> Record:
    process.communicate()
    record = read_record(job.folder)
    if record and record.status != "running" and process.returncode == 0:
        return record
    if process.returncode < 0:
        advice = f"lower --jobs or a batch_size of {job.setup.method.name}; --dry-run estimates each stage's memory"
        cause = f"its process was killed by signal {-process.returncode}, perhaps for lack of memory"
        return record_failure(job, f"{cause}: {advice}")
    return record_failure(job, f"its process ended with status {process.returncode} and left no result")
