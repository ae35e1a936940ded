"""The entry point, and the exit statuses: 2 for a mistake in the request, 1 for a failure."""

import gc
import io
import signal
import sys
from typing import NoReturn

import click

from cilbench.cli import data, listing, reading, studies, training
from cilbench.messages import show_messages
from cilbench.protocols.errors import Failure, Stopped, UsageError


@click.group(
    commands=[
        *training.COMMANDS,
        *reading.COMMANDS,
        studies.study,
        studies.paper,
        data.data_command,
        listing.list_command,
    ],
    invoke_without_command=True,
    context_settings={"max_content_width": 120},
)
@click.version_option(package_name="cilbench", message="cilbench %(version)s")
@click.pass_context
def app(context: click.Context) -> None:
    """Compare class-incremental learning methods under equal conditions."""
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: list[str] | None = None) -> NoReturn:
    show_messages()
    if arguments is None:
        # Searching PyTorch's and MLflow's objects for cycles is a third of the start.
        gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # piped on Windows, or in the C locale, it could not hold a name
    signal.signal(signal.SIGTERM, _stop)
    try:
        status = app(arguments, prog_name="cilbench", standalone_mode=False)
    except UsageError as error:
        _leave(2, f"error: {' '.join(str(error).splitlines())}")
    except click.exceptions.NoArgsIsHelpError as error:
        _leave(2, error.format_message())
    except click.ClickException as error:
        _leave(2, f"error: {error.format_message()}")
    except (Stopped, click.Abort) as stop:
        number = stop.signal_number if isinstance(stop, Stopped) else signal.SIGINT
        _leave(128 + number, "stopped; the same command continues from here")
    except (Failure, OSError) as error:
        _leave(1, f"error: {error}")
    sys.exit(status)


def _stop(signal_number: int, _: object) -> NoReturn:
    """Unwind as Ctrl-C does, so that workers and cluster jobs are stopped with us."""
    raise Stopped(signal_number)


def _leave(status: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
