"""`cilbench study`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from cilbench.cli.options import ExperimentCommand, format_option, list_option
from cilbench.cli.training import own_the_process, say_where
from cilbench.planning.options import Experiment
from cilbench.reporting.cells import Format

if TYPE_CHECKING:
    from cilbench.studies.questions import Outcome


@click.group()
def study() -> None:
    """Run what a question needs, and answer it in a table and figures."""


@study.command(cls=ExperimentCommand)
@list_option("--epc", default="20,10,5,3", help="Exemplars per class to try. Default: 20,10,5,3.")
@format_option
def epc(experiment: Experiment, epc: list[str], format: Format) -> None:
    """Accuracy and MB against exemplars per class, beside the methods that keep none."""
    from cilbench.studies.questions import epc_study

    _show(lambda: epc_study(experiment, epc), experiment, format)


@study.command(cls=ExperimentCommand)
@list_option("--mb", help="Budgets in MB.")
@click.option("--match", metavar="METHOD", help="Take this method's memory as the budget.")
@format_option
def budget(experiment: Experiment, mb: list[str], match: str | None, format: Format) -> None:
    """All methods at equal memory, with AUC-A and AUC-L."""
    from cilbench.studies.questions import budget_study

    _show(lambda: budget_study(experiment, mb, match), experiment, format)


@study.command(cls=ExperimentCommand)
@format_option
def stability(experiment: Experiment, format: Format) -> None:
    """Accuracy on old, new and all classes, side by side."""
    from cilbench.studies.questions import stability_study

    _show(lambda: stability_study(experiment), experiment, format)


@study.command(cls=ExperimentCommand)
@click.option("--vary", metavar="METHOD.NAME=A,B", multiple=True, help="A row for each value. Repeatable.")
@format_option
def ablation(experiment: Experiment, vary: tuple[str, ...], format: Format) -> None:
    """Each method as it is, and with one setting changed at a time."""
    from cilbench.studies.questions import ablation_study

    _show(lambda: ablation_study(experiment, vary), experiment, format)


def _show(do: Callable[[], "Outcome"], experiment: Experiment, format: Format) -> None:
    from cilbench.launch.grid import raise_failures
    from cilbench.reporting.render import print_table

    own_the_process()
    outcome = do()
    print_table(outcome.table, format)
    say_where(experiment, outcome.tex)
    raise_failures(outcome.records)
