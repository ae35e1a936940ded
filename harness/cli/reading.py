"""Commands that only read records. None of them imports torch."""

import logging
from typing import Annotated

from typer import Argument, Option

from cilbench.cli.options import RESULTS, Methods, Out, Protocols, TableFormat
from cilbench.experiments.experiment import listed
from cilbench.protocols.memory import Count
from cilbench.reporting.columns import COLUMNS, DEFAULT_COLUMNS

log = logging.getLogger(__name__)

Quote = Annotated[bool, Option("--published", help="Add the papers' figures, marked as quoted.")]


def table(
    out: Out = RESULTS,
    protocols: Protocols = "",
    methods: Methods = "",
    columns: Annotated[str, Option(metavar="A,B", help=f"From: {', '.join(COLUMNS)}.")] = ",".join(DEFAULT_COLUMNS),
    versus: Annotated[str | None, Option(metavar="METHOD", help="Add paired differences from this method.")] = None,
    published: Quote = False,
    format: TableFormat = "rich",
) -> None:
    """Print the comparison table of the finished runs."""
    from cilbench.reporting.comparison import comparison_table
    from cilbench.reporting.render import print_table
    from cilbench.reporting.selection import select

    records, figures = select(out, listed(protocols), listed(methods), published)
    print_table(comparison_table(records, listed(columns) or DEFAULT_COLUMNS, figures, versus), format)


def plot(
    kinds: Annotated[list[str] | None, Argument(help="curve, epc, mb, stability or matrix. Default: all.")] = None,
    out: Out = RESULTS,
    protocols: Protocols = "",
    methods: Methods = "",
    count: Annotated[Count, Option(help="What the MB axis counts.")] = "total",
) -> None:
    """Draw the finished runs as PDF and PNG files in OUT/figures, and print their paths."""
    from cilbench.reporting.plots import figures, save_figures
    from cilbench.reporting.selection import select

    records, _ = select(out, listed(protocols), listed(methods))
    drawn = figures(records, listed(",".join(kinds or [])), count)
    print(*save_figures(drawn, out.expanduser() / "figures"), sep="\n")


def report(out: Out = RESULTS, protocols: Protocols = "", methods: Methods = "", published: Quote = False) -> None:
    """Write OUT/report.html: one self-contained page of tables, figures and commands."""
    from cilbench.files import write_text
    from cilbench.reporting.report import html_report
    from cilbench.reporting.selection import select
    from cilbench.reporting.study_files import read_study, study_folders

    records, figures = select(out, listed(protocols), listed(methods), published)
    keys = {record.setup.key for record in records}
    studies = [study for study in map(read_study, study_folders(out.expanduser())) if study and keys >= {*study.runs}]
    write_text(path := out.expanduser() / "report.html", html_report(records, figures, studies))
    print(path)


def sync(
    out: Out = RESULTS,
    tracking_uri: Annotated[str | None, Option(metavar="URI", help="Default: as for `run`.")] = None,
) -> None:
    """Upload to MLflow whatever it lacks."""
    from cilbench.reporting import tracking

    log.info("MLflow is up to date with %d runs", tracking.sync(tracking_uri, out.expanduser()))
