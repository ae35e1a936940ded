"""Commands that plan or train."""

import logging
import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from cilbench.cli.options import TableFormat, takes_experiment
from cilbench.experiments.experiment import Experiment
from cilbench.protocols.errors import UsageError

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


@takes_experiment
def tune(
    experiment: Experiment,
    trials: Annotated[int, Option(min=1, help="For each method; the first tries its defaults.")] = 20,
    metric: Annotated[Literal["avg", "last"], Option(help="What to maximise on the validation images.")] = "avg",
    format: TableFormat = "rich",
) -> None:
    """Search each method's settings on validation images, and write a config file for `run`."""
    from cilbench.experiments.tuning import tune_methods
    from cilbench.reporting.render import print_table

    table, config = tune_methods(experiment, trials, metric)
    print_table(table, format)
    log.info("Next: cilbench run --config %s", shlex.quote(str(config)))


def predict(
    run: Annotated[Path, Argument(help="A run's folder, under OUT/runs.")],
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    top: Annotated[int, Option(min=1, help="Classes to print for each image.")] = 3,
    format: TableFormat = "rich",
) -> None:
    """Print the best classes for some images, by a finished run's model."""
    from cilbench.data.folders import images_under
    from cilbench.engine.classifier import load
    from cilbench.reporting.render import print_table
    from cilbench.reporting.table import Table, cells, number

    paths = [path for given in images for path in (sorted(images_under(given)) if given.is_dir() else [given])]
    if not paths:
        raise UsageError(f"no images in {', '.join(map(str, images))}")
    found = [
        (str(path), name, rank, score)
        for path, best in zip(paths, load(run).predict(paths, top), strict=True)
        for rank, (name, score) in enumerate(best, start=1)
    ]
    headers = ["Image", "Class", "Rank", "Score"]
    data = [dict(zip(map(str.lower, headers), row, strict=True)) for row in found]
    rows = [cells(*row[:3], number(row[3], 3)) for row in found]
    print_table(Table(headers, rows, "Scores are the method's own, not probabilities.", data, text_columns=2), format)


def say_where(experiment: Experiment, tex: Path) -> None:
    from cilbench.reporting.tracking import how_to_view

    log.info("LaTeX:  %s", tex)
    if view := how_to_view(experiment.tracking_uri, experiment.folder):
        log.info("MLflow: %s", view)
