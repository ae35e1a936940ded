"""Commands that plan or train."""

import logging
import shlex
from pathlib import Path

import click

from cilbench.cli.options import PATH, ExperimentCommand, format_option
from cilbench.planning.options import Experiment
from cilbench.protocols.errors import UsageError
from cilbench.reporting.cells import Format

log = logging.getLogger(__name__)


@click.command(cls=ExperimentCommand)
@click.option("--dry-run", is_flag=True, help="Print tasks, stages, #P, MB and peak memory; train nothing.")
@format_option
def run(experiment: Experiment, dry_run: bool, format: Format) -> None:
    """Train methods on protocols and print their table. Run it again to continue where it stopped."""
    from cilbench.cli.plan_tables import dry_run_table, memory_table
    from cilbench.engine.process import own_the_process
    from cilbench.launch.grid import finished, raise_failures, run_plans
    from cilbench.planning.plans import make_plans
    from cilbench.reporting.comparison import comparison_table
    from cilbench.reporting.render import free_stem, print_table, save_table

    plans = make_plans(experiment)
    if dry_run:
        for table in [memory_table(plans)] if format in ("csv", "json") else map(dry_run_table, plans):
            print_table(table, format)
        return
    own_the_process()
    records = [record for own in run_plans(plans) for record in own]
    if finished(records):
        table = comparison_table(finished(records))
        print_table(table, format)
        name = "+".join(dict.fromkeys(plan.protocol.name for plan in plans))[:120]
        say_where(experiment, save_table(table, free_stem(table, experiment.out.expanduser() / "tables" / name)))
    raise_failures(records)


@click.command(cls=ExperimentCommand)
@format_option
def memory(experiment: Experiment, format: Format) -> None:
    """What each method holds, in MB and in exemplars per class. Needs no data."""
    from cilbench.cli.plan_tables import memory_table
    from cilbench.planning.plans import make_plans
    from cilbench.reporting.render import print_table

    print_table(memory_table(make_plans(experiment)), format)


@click.command(cls=ExperimentCommand)
@click.option(
    "--trials", type=click.IntRange(1), default=20, help="For each method, from its defaults on. Default: 20."
)
@click.option("--metric", type=click.Choice(["avg", "last"]), default="avg", help="What to maximise. Default: avg.")
@format_option
def tune(experiment: Experiment, trials: int, metric: str, format: Format) -> None:
    """Search each method's settings on validation images, and write a config file for `run`."""
    from cilbench.engine.process import own_the_process
    from cilbench.reporting.render import print_table
    from cilbench.studies.tuning import tune_methods

    own_the_process()
    table, config = tune_methods(experiment, trials, metric)
    print_table(table, format)
    log.info("Next: cilbench run --config %s", shlex.quote(str(config)))


@click.command()
@click.argument("run", type=PATH)
@click.argument("images", type=PATH, nargs=-1, required=True)
@click.option("--top", type=click.IntRange(1), default=3, help="Classes to print for each image. Default: 3.")
@click.option("--trust-code", is_flag=True, help="Run the code of an outside method, from the run's folder.")
@format_option
def predict(run: Path, images: tuple[Path, ...], top: int, trust_code: bool, format: Format) -> None:
    """Print the best classes for some images, by a finished run's model.

    RUN is its folder, under OUT/runs. IMAGES are files, or folders of them.
    """
    from cilbench.data.readers.folders import images_under
    from cilbench.predict import load
    from cilbench.records.table import Table
    from cilbench.reporting.cells import cells, number
    from cilbench.reporting.render import print_table

    paths = [path for given in images for path in (sorted(images_under(given)) if given.is_dir() else [given])]
    if not paths:
        raise UsageError(f"no images in {', '.join(map(str, images))}")
    found = [
        (str(path), name, rank, score)
        for path, best in zip(paths, load(run, trust_code).predict(paths, top), strict=True)
        for rank, (name, score) in enumerate(best, start=1)
    ]
    headers = ["Image", "Class", "Rank", "Score"]
    data = [dict(zip(map(str.lower, headers), row, strict=True)) for row in found]
    rows = [cells(*row[:3], number(row[3], 3)) for row in found]
    print_table(Table(headers, rows, "Scores are the method's own, not probabilities.", data, text_columns=2), format)


def say_where(experiment: Experiment, tex: Path) -> None:
    from cilbench.reporting.mlflow_sync import Tracking

    log.info("LaTeX:  %s", tex)
    if tracking := Tracking.of(experiment.tracking_uri, experiment.folder):
        log.info("MLflow: %s", tracking.how_to_view())


COMMANDS = [run, memory, tune, predict]
