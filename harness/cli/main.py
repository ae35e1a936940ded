"""The entry point, and the exit statuses: 2 for a mistake in the request, 1 for a failure."""

import signal
import sys
from importlib.metadata import version as installed_version
from typing import Annotated, NoReturn

import typer

from cilbench.cli import listing, reading, running, studies
from cilbench.messages import show_messages
from cilbench.protocols.errors import Failure, Stopped, UsageError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (
    running.run,
    reading.table,
    running.memory,
    reading.plot,
    reading.report,
    running.tune,
    running.predict,
    reading.sync,
):
    app.command()(command)
app.command("list")(listing.list_command)
app.add_typer(studies.app, name="study")


@app.callback(invoke_without_command=True)
def about(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Compare class-incremental learning methods under equal conditions."""
    if version or context.invoked_subcommand is None:
        print(f"cilbench {installed_version('cilbench')}" if version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> NoReturn:
    show_messages()
    signal.signal(signal.SIGTERM, _stop)
    try:
        status = app(arguments, prog_name="cilbench", standalone_mode=False)
    except UsageError as error:
        _leave(2, f"error: {' '.join(str(error).splitlines())}")
    except typer.TyperException as error:
        _leave(2, f"error: {error.format_message()}")
    except Stopped as stop:
        _leave(128 + stop.signal_number, "stopped; the same command continues from here")
    except (Failure, OSError) as error:
        _leave(1, f"error: {error}")
    sys.exit(status)


def _stop(signal_number: int, _: object) -> NoReturn:
    """Unwind as Ctrl-C does, so that workers and cluster jobs are stopped with us."""
    raise Stopped(signal_number)


def _leave(status: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
