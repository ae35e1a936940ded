"""`cilbench study` and `cilbench paper`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from cilbench.cli.options import ExperimentCommand, format_option, list_option
from cilbench.cli.training import say_where
from cilbench.planning.options import Experiment, assignments
from cilbench.protocols.datasets import CUSTOM, DATASETS
from cilbench.reporting.cells import Format

if TYPE_CHECKING:
    from cilbench.studies.questions import Question


@click.group()
def study() -> None:
    """Run what a question needs, and answer it in a table and figures."""


@study.command(cls=ExperimentCommand)
@list_option("--epc", default="20,10,5,3", help="Exemplars per class to try. Default: 20,10,5,3.")
@format_option
def epc(experiment: Experiment, epc: list[str], format: Format) -> None:
    """Accuracy and MB against exemplars per class, beside the methods that keep none."""
    from cilbench.studies.questions import epc_study

    _show(partial(epc_study, values=epc), experiment, format)


@study.command(cls=ExperimentCommand)
@list_option("--mb", help="Budgets in MB.")
@click.option("--match", metavar="METHOD", help="Take this method's memory as the budget.")
@format_option
def budget(experiment: Experiment, mb: list[str], match: str | None, format: Format) -> None:
    """All methods at equal memory, with AUC-A and AUC-L."""
    from cilbench.studies.questions import budget_study

    _show(partial(budget_study, megabytes=mb, match=match), experiment, format)


@study.command(cls=ExperimentCommand)
@format_option
def stability(experiment: Experiment, format: Format) -> None:
    """Accuracy on old, new and all classes, side by side."""
    from cilbench.studies.questions import stability_study

    _show(stability_study, experiment, format)


@study.command(cls=ExperimentCommand)
@click.option("--vary", metavar="METHOD.NAME=A,B", multiple=True, help="A row for each value. Repeatable.")
@format_option
def ablation(experiment: Experiment, vary: tuple[str, ...], format: Format) -> None:
    """Each method as it is, and with one setting changed at a time."""
    from cilbench.studies.questions import ablation_study

    _show(partial(ablation_study, variations=vary), experiment, format)


def _show(ask: Callable[..., "Question"], experiment: Experiment, format: Format) -> None:
    from cilbench.engine.process import own_the_process
    from cilbench.launch.grid import raise_failures
    from cilbench.planning.plans import planner
    from cilbench.reporting.render import print_table
    from cilbench.studies.questions import answer

    own_the_process()
    outcome = answer(ask(planner(), experiment))
    print_table(outcome.table, format)
    say_where(experiment, outcome.tex)
    raise_failures(outcome.records)


class _PaperCommand(ExperimentCommand):
    """The file names the methods and protocols, so the options given are not yet an experiment."""

    left_out = ("methods", "protocol", "config")

    def gather(self, given: dict[str, Any]) -> object:
        return given


@click.command(cls=_PaperCommand)
@click.argument("file", metavar="FILE.toml|NAME")
@click.option("--data", metavar="[DATASET=]PATH", multiple=True, help="Instead of a download. Repeatable.")
@click.option("--dry-run", is_flag=True, help="List the runs; train nothing.")
@format_option
def paper(experiment: dict[str, Any], file: str, data: tuple[str, ...], dry_run: bool, format: Format) -> None:
    """Train what a file's tables and figures need, write them to OUT/papers, and print their paths.

    NAME is demo or create-supplement. Options given here win over the file's.
    """
    from cilbench.engine.process import own_the_process
    from cilbench.reporting.render import print_table
    from cilbench.studies.paper import Paper
    from cilbench.studies.paper_file import PaperFile

    if data:
        is_one_path = len(data) == 1 and data[0].partition("=")[0] not in (*DATASETS, CUSTOM)
        experiment["data"] = data[0] if is_one_path else assignments(data)
    planned = Paper(PaperFile.read(file), experiment)
    if dry_run:
        print_table(planned.run_table(), format)
        return
    own_the_process()
    print(*planned.write(), sep="\n")
