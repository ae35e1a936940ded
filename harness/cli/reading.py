"""Commands that only read records. None of them imports torch."""

import logging
from pathlib import Path
from typing import get_args

import click

from cilbench.cli.options import format_option, list_option, out_option, together
from cilbench.planning.options import listed
from cilbench.protocols.memory import Count
from cilbench.reporting.cells import Format
from cilbench.reporting.columns import COLUMNS, DEFAULT_COLUMNS

log = logging.getLogger(__name__)

_choosing = together(
    out_option,
    list_option("--protocols", "--protocol", help="Only these protocols, in this order."),
    list_option("--methods", help="Only these methods, in this order."),
)
_published = click.option("--published", is_flag=True, help="Add the papers' figures, marked as quoted.")


@click.command()
@_choosing
@list_option("--columns", help=f"From: {', '.join(COLUMNS)}. Default: {','.join(DEFAULT_COLUMNS)}.")
@click.option("--versus", metavar="METHOD", help="Add paired differences from this method.")
@_published
@format_option
def table(
    out: Path,
    protocols: list[str],
    methods: list[str],
    columns: list[str],
    versus: str | None,
    published: bool,
    format: Format,
) -> None:
    """Print the comparison table of the finished runs."""
    from cilbench.reporting.comparison import comparison_table
    from cilbench.reporting.render import print_table
    from cilbench.reporting.selection import select

    records, figures = select(out, protocols, methods, published)
    print_table(comparison_table(records, columns or DEFAULT_COLUMNS, figures, versus), format)


@click.command()
@click.argument("kinds", nargs=-1)
@_choosing
@click.option("--count", type=click.Choice(get_args(Count)), default="total", help="What the MB axis counts.")
def plot(kinds: tuple[str, ...], out: Path, protocols: list[str], methods: list[str], count: Count) -> None:
    """Draw the finished runs as PDF and PNG files in OUT/figures, and print their paths.

    KINDS are curve, epc, mb, stability or matrix. Default: all.
    """
    from cilbench.reporting.plots import figures, save_figures
    from cilbench.reporting.selection import select

    records, _ = select(out, protocols, methods)
    drawn = figures(records, listed(",".join(kinds)), count)
    print(*save_figures(drawn, out.expanduser() / "figures"), sep="\n")


@click.command()
@_choosing
@_published
def report(out: Path, protocols: list[str], methods: list[str], published: bool) -> None:
    """Write OUT/report.html: one self-contained page of tables, figures and commands."""
    from cilbench.files import write_text
    from cilbench.records.study import read_study, study_folders
    from cilbench.reporting.report import html_report
    from cilbench.reporting.selection import select

    records, figures = select(out, protocols, methods, published)
    keys = {record.setup.key for record in records}
    studies = [study for study in map(read_study, study_folders(out.expanduser())) if study and keys >= {*study.runs}]
    write_text(path := out.expanduser() / "report.html", html_report(records, figures, studies))
    print(path)


@click.command()
@out_option
@click.option("--tracking-uri", metavar="URI", help="Default: as for `run`.")
@click.option("--experiment-prefix", metavar="TEXT", default="", help="As for `run`.")
def sync(out: Path, tracking_uri: str | None, experiment_prefix: str) -> None:
    """Upload to MLflow whatever it lacks."""
    from cilbench.reporting import mlflow_sync

    tracking = mlflow_sync.Tracking.of(tracking_uri, out.expanduser(), experiment_prefix)
    log.info("MLflow is up to date with %d runs", mlflow_sync.sync(tracking))


COMMANDS = [table, plot, report, sync]
