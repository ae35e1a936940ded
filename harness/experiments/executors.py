"""Where jobs run."""

import logging
from collections.abc import Callable, Sequence

from filelock import Timeout

from cilbench.engine.run import Job, execute
from cilbench.experiments.experiment import Experiment
from cilbench.experiments.planning import Plan
from cilbench.reporting.records import Record

log = logging.getLogger(__name__)

Executor = Callable[[Sequence[Job], Experiment], list[Record]]


def executor_for(plans: Sequence[Plan]) -> Executor:
    return in_this_process


def in_this_process(jobs: Sequence[Job], experiment: Experiment) -> list[Record]:
    records, taken = [], []
    for job in jobs:
        try:
            records.append(execute(job, allow_bar=True, wait=False))
        except Timeout:
            log.info("another command is running %s", job.setup.label)
            taken.append(job)
    return records + [execute(job, allow_bar=True) for job in taken]
