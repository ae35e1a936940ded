"""Commands that plan or train."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from cilbench.cli.options import TableFormat, takes_experiment
from cilbench.experiments.experiment import Experiment

log = logging.getLogger(__name__)


@takes_experiment
def run(
    experiment: Experiment,
    dry_run: Annotated[bool, Option("--dry-run", help="Print tasks, stages, #P and MB; train nothing.")] = False,
    format: TableFormat = "rich",
) -> None:
    """Train methods on protocols and print their table. Run it again to continue where it stopped."""
    from cilbench.experiments.grid import finished, raise_failures, run_plans
    from cilbench.experiments.overview import dry_run_table, memory_table
    from cilbench.experiments.planning import make_plans
    from cilbench.reporting.comparison import comparison_table
    from cilbench.reporting.render import print_table, save_table

    plans = make_plans(experiment)
    if dry_run:
        for table in [memory_table(plans)] if format in ("csv", "json") else map(dry_run_table, plans):
            print_table(table, format)
        return
    records = [record for own in run_plans(plans) for record in own]
    if finished(records):
        table = comparison_table(finished(records))
        print_table(table, format)
        name = "+".join(dict.fromkeys(plan.protocol.name for plan in plans))[:120]
        say_where(experiment, save_table(table, experiment.out.expanduser() / "tables" / name))
    raise_failures(records)


@takes_experiment
def memory(experiment: Experiment, format: TableFormat = "rich") -> None:
    """What each method holds, in MB and in exemplars per class. Needs no data."""
    from cilbench.experiments.overview import memory_table
    from cilbench.experiments.planning import make_plans
    from cilbench.reporting.render import print_table

    print_table(memory_table(make_plans(experiment)), format)


def say_where(experiment: Experiment, tex: Path) -> None:
    from cilbench.reporting.tracking import how_to_view

    log.info("LaTeX:  %s", tex)
    if view := how_to_view(experiment.tracking_uri, experiment.folder):
        log.info("MLflow: %s", view)
