"""`cilbench study`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from cilbench.cli.options import TableFormat, takes_experiment
from cilbench.cli.running import say_where
from cilbench.experiments.experiment import Experiment, listed
from cilbench.reporting.table import Format

if TYPE_CHECKING:
    from cilbench.experiments.studies import Outcome

app = Typer(help="Run what a question needs, and answer it in a table and figures.")


@app.command()
@takes_experiment
def epc(
    experiment: Experiment,
    epc: Annotated[str, Option(metavar="A,B,C", help="Exemplars per class to try.")] = "20,10,5,3",
    format: TableFormat = "rich",
) -> None:
    """Accuracy and MB against exemplars per class, beside the methods that keep none."""
    from cilbench.experiments.studies import epc_study

    _show(epc_study(experiment, listed(epc)), experiment, format)


@app.command()
@takes_experiment
def budget(
    experiment: Experiment,
    mb: Annotated[str, Option(metavar="A,B,C", help="Budgets in MB.")] = "",
    match: Annotated[str | None, Option(metavar="METHOD", help="Take this method's memory as the budget.")] = None,
    format: TableFormat = "rich",
) -> None:
    """All methods at equal memory, with AUC-A and AUC-L."""
    from cilbench.experiments.studies import budget_study

    _show(budget_study(experiment, listed(mb), match), experiment, format)


@app.command()
@takes_experiment
def stability(experiment: Experiment, format: TableFormat = "rich") -> None:
    """Accuracy on old, new and all classes, side by side."""
    from cilbench.experiments.studies import stability_study

    _show(stability_study(experiment), experiment, format)


@app.command()
@takes_experiment
def ablation(
    experiment: Experiment,
    vary: Annotated[list[str], Option(metavar="METHOD.NAME=A,B", help="A row for each value. Repeatable.")],
    format: TableFormat = "rich",
) -> None:
    """Each method as it is, and with one setting changed at a time."""
    from cilbench.experiments.studies import ablation_study

    _show(ablation_study(experiment, vary), experiment, format)


def _show(outcome: "Outcome", experiment: Experiment, format: Format) -> None:
    from cilbench.experiments.grid import raise_failures
    from cilbench.reporting.render import print_table

    print_table(outcome.table, format)
    say_where(experiment, outcome.tex)
    raise_failures(outcome.records)
