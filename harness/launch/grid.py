"""Runs the plans of one command, skipping what is finished and mirroring to MLflow meanwhile."""

import logging
from collections.abc import Sequence

from cilbench.launch.earlier_runs import finished_earlier
from cilbench.launch.executors import executor_for
from cilbench.planning.hardware import choose_hardware
from cilbench.planning.job import Job
from cilbench.planning.plans import Plan
from cilbench.planning.preparation import make_jobs
from cilbench.protocols.errors import Failure
from cilbench.records.record import Record, Setup
from cilbench.reporting.mlflow_sync import Tracking, mirroring

log = logging.getLogger(__name__)


class RunsFailed(Failure):
    """Some runs of a grid failed. The others are finished and stored."""

    def __init__(self, failed: Sequence[Record], total: int) -> None:
        causes = "".join(f"\n  {record.setup.label}: {record.error}" for record in failed)
        super().__init__(f"{len(failed)} of {total} runs failed (each one's error.txt has the details):{causes}")


def run_plans(plans: Sequence[Plan], quietly: bool = False) -> list[list[Record]]:
    """For each plan, a finished or failed record per seed."""
    experiment = plans[0].experiment
    execute_all = executor_for(plans)
    tracking = Tracking.of(experiment.tracking_uri, experiment.folder, experiment.experiment_prefix)
    jobs = make_jobs(plans)
    distinct: dict[str, Job] = {job.setup.key: job for own in jobs for job in own}
    records = finished_earlier(list(distinct.values()))
    pending = [job for key, job in distinct.items() if key not in records]
    if pending and not quietly:
        for hardware in dict.fromkeys(choose_hardware(plan.experiment, plan.protocol) for plan in plans):
            log.info("%s", hardware)
        for line in dict.fromkeys(_data_line(job.setup) for job in pending):
            log.info("%s", line)
    with mirroring(tracking, [job.folder for job in distinct.values()]):
        if pending:
            records |= {record.setup.key: record for record in execute_all(pending, experiment)}
    return [[records[job.setup.key] for job in own] for own in jobs]


def _data_line(setup: Setup) -> str:
    data, protocol = setup.data, setup.protocol
    return (
        f"{data.name or protocol.dataset}: {data.layout}, {protocol.classes:,} classes, {data.train_images:,} training "
        f"and {data.test_images:,} {'validation' if data.validation else 'test'} images ({data.split}), "
        f"{protocol.side} px, {data.in_both:,} in both"
    )


def finished(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.status == "finished"]


def raise_failures(records: Sequence[Record]) -> None:
    distinct = {record.setup.key: record for record in records}.values()
    if failed := [record for record in distinct if record.status != "finished"]:
        raise RunsFailed(failed, len(distinct))
