"""Runs the plans of one command, skipping what is finished and mirroring to MLflow meanwhile."""

import logging
from collections.abc import Sequence

from cilbench.engine.job import Job
from cilbench.experiments.executors import executor_for
from cilbench.experiments.jobs import make_jobs
from cilbench.experiments.planning import Plan
from cilbench.protocols.errors import Failure
from cilbench.reporting.records import Record
from cilbench.reporting.tracking import mirroring

log = logging.getLogger(__name__)


class RunsFailed(Failure):
    """Some runs of a grid failed. The others are finished and stored."""

    def __init__(self, failed: Sequence[Record], total: int) -> None:
        causes = "".join(f"\n  {record.setup.label}: {record.error}" for record in failed)
        super().__init__(f"{len(failed)} of {total} runs failed (each one's error.txt has the details):{causes}")


def run_plans(plans: Sequence[Plan]) -> list[list[Record]]:
    """For each plan, a finished or failed record per seed."""
    experiment = plans[0].experiment
    execute_all = executor_for(plans)
    jobs = make_jobs(plans)
    distinct: dict[str, Job] = {job.setup.key: job for own in jobs for job in own}
    records = {key: record for key, job in distinct.items() if (record := job.finished_record())}
    if records:
        log.info("%d of %d runs are already finished", len(records), len(distinct))
    for key, record in records.items():
        if distinct[key].setup.method.tuned and not record.setup.method.tuned:  # tuning chose what had been run before
            records[key] = record.model_copy(update={"setup": distinct[key].setup})
            records[key].save(distinct[key].folder)
    pending = [job for key, job in distinct.items() if key not in records]
    with mirroring(experiment.tracking_uri, experiment.folder, [job.folder for job in distinct.values()]):
        if pending:
            records |= {record.setup.key: record for record in execute_all(pending, experiment)}
    return [[records[job.setup.key] for job in own] for own in jobs]


def finished(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.status == "finished"]


def raise_failures(records: Sequence[Record]) -> None:
    distinct = {record.setup.key: record for record in records}.values()
    if failed := [record for record in distinct if record.status != "finished"]:
        raise RunsFailed(failed, len(distinct))
