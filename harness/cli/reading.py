"""Commands that work on records alone. None of them imports torch."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from cilbench.cli.options import PATH, format_option, list_option, out_option, together
from cilbench.planning.options import assignments, listed
from cilbench.protocols.memory import Count
from cilbench.reporting.cells import Format
from cilbench.reporting.columns import COLUMNS, DEFAULT_COLUMNS

if TYPE_CHECKING:
    from cilbench.protocols.published import Published
    from cilbench.records.record import Record

log = logging.getLogger(__name__)

_choosing = together(
    out_option,
    list_option("--protocols", "--protocol", help="Only these protocols, in this order."),
    list_option("--methods", help="Only these methods, in this order."),
    click.option(
        "--where",
        metavar="NAME=A,B",
        multiple=True,
        help="Only runs with one of these values of epc, seed, precision, backbone, or a setting. Repeatable.",
    ),
    click.option("--rename", metavar="METHOD=TITLE", multiple=True, help="What to call a method. Repeatable."),
    click.option("--all-versions", is_flag=True, help="Not only the newest version of each method's code."),
    click.option("--published", is_flag=True, help="Add the papers' figures, marked as quoted."),
    click.option("--quoted", type=PATH, metavar="FILE.csv", help="Add figures of your own choice, marked as quoted."),
)
_rank_quoted = click.option("--rank-quoted", is_flag=True, help="Rank quoted rows together with measured ones.")
_tracking = together(
    click.option("--tracking-uri", metavar="URI", help="Default: as for `run`."),
    click.option("--experiment-prefix", metavar="TEXT", default="", help="As for `run`."),
)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Records hold no cycles, yet the collector's walks over 10,000 of them would take most of a command's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@_without_collecting()
def _select(
    out: Path, where: tuple[str, ...], rename: tuple[str, ...], **others: Any
) -> tuple[list["Record"], list["Published"]]:
    from cilbench.reporting.selection import Choice, select

    wanted: dict[str, list[str]] = {}
    for condition in where:
        ((name, text),) = assignments(condition).items()
        wanted.setdefault(name, []).extend([text] if text.startswith("[") else listed(text) or [text])
    return select(out, Choice(where=wanted, rename=assignments(rename), **others))


@click.command()
@_choosing
@_rank_quoted
@list_option("--columns", help=f"From: {', '.join(COLUMNS)}. Default: {','.join(DEFAULT_COLUMNS)}.")
@click.option("--versus", metavar="METHOD", help="Add paired differences from this method.")
@click.option("--caption", metavar="TEXT", default="", help="In place of the caption's first sentence.")
@click.option("--label", metavar="TEXT", default="", help="For LaTeX. Default: tab: and the protocols.")
@format_option
def table(
    columns: list[str], versus: str | None, rank_quoted: bool, caption: str, label: str, format: Format, **choice: Any
) -> None:
    """Print the comparison table of the finished runs."""
    from cilbench.reporting.comparison import comparison_table
    from cilbench.reporting.render import print_table

    records, quoted = _select(**choice)
    made = comparison_table(records, columns or DEFAULT_COLUMNS, quoted, versus, rank_quoted)
    print_table(made.captioned(caption, label), format)


@click.command()
@click.argument("kinds", nargs=-1)
@_choosing
@click.option("--count", type=click.Choice(get_args(Count)), default="total", help="What the MB axis counts.")
def plot(kinds: tuple[str, ...], count: Count, **choice: Any) -> None:
    """Draw the finished runs as PDF and PNG files in OUT/figures, and print their paths.

    KINDS are curve, epc, mb, stability, matrix, confusion or tsne. Default: the first five.
    """
    from cilbench.reporting.plots import figures, save_figures

    (records, quoted), out = _select(**choice), choice["out"].expanduser()
    drawn = figures(records, listed(",".join(kinds)), count, out, quoted)
    print(*save_figures(drawn, out / "figures"), sep="\n")


@click.command()
@_choosing
@_rank_quoted
def report(rank_quoted: bool, **choice: Any) -> None:
    """Write OUT/report.html: one self-contained page of tables, figures and commands."""
    from cilbench.files import write_text
    from cilbench.records.study import read_study, study_folders
    from cilbench.reporting.report import html_report

    (records, quoted), out = _select(**choice), choice["out"].expanduser()
    keys = {record.setup.key for record in records}
    studies = [study for study in map(read_study, study_folders(out)) if study and keys >= {*study.runs}]
    write_text(path := out / "report.html", html_report(records, quoted, studies, rank_quoted))
    print(path)


@click.command()
@out_option
@format_option
def runs(out: Path, format: Format) -> None:
    """List every run: finished, running, stopped, or failed with its cause."""
    from cilbench.reporting.render import print_table
    from cilbench.reporting.run_list import runs_table

    with _without_collecting():
        print_table(runs_table(out.expanduser()), format)


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@out_option
@_tracking
def remove(ids: tuple[str, ...], out: Path, tracking_uri: str | None, experiment_prefix: str) -> None:
    """Delete runs, here and in MLflow. An ID is one from `cilbench runs`, or a run's folder."""
    from cilbench.launch.removal import remove_runs
    from cilbench.reporting.mlflow_sync import Tracking

    remove_runs(out.expanduser(), ids, Tracking.of(tracking_uri, out.expanduser(), experiment_prefix))


@click.command()
@out_option
@_tracking
def sync(out: Path, tracking_uri: str | None, experiment_prefix: str) -> None:
    """Upload to MLflow whatever it lacks."""
    from cilbench.reporting import mlflow_sync

    tracking = mlflow_sync.Tracking.of(tracking_uri, out.expanduser(), experiment_prefix)
    log.info("MLflow is up to date with %d runs", mlflow_sync.sync(tracking))


COMMANDS = [table, plot, report, runs, remove, sync]
