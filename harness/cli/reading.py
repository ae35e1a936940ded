"""Commands that only read records. None of them imports torch."""

import logging
from typing import Annotated

from typer import Option

from cilbench.cli.options import RESULTS, Methods, Out, Protocols, TableFormat
from cilbench.experiments.experiment import listed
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


def sync(
    out: Out = RESULTS,
    tracking_uri: Annotated[str | None, Option(metavar="URI", help="Default: as for `run`.")] = None,
) -> None:
    """Upload to MLflow whatever it lacks."""
    from cilbench.reporting import tracking

    log.info("MLflow is up to date with %d runs", tracking.sync(tracking_uri, out.expanduser()))
