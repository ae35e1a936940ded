"""The options that several commands share."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from cilbench.planning.options import Experiment, declared_options, flag, listed
from cilbench.reporting.cells import Format

PATH = click.Path(path_type=Path, readable=False)


def _as_list(_: click.Context, __: click.Parameter, text: str | None) -> list[str]:
    return listed(text or "")


list_option = partial(click.option, metavar="A,B", callback=_as_list)
"""One whose value is a list with commas."""
out_option = click.option(
    "--out", type=PATH, metavar="DIR", default="results", help="The folder that holds the runs. Default: results."
)
format_option = click.option(
    "--format", type=click.Choice(get_args(Format)), default="rich", help="How to print the table."
)


class _RunOption(click.Option):
    section = "What to run"


class ExperimentCommand(click.Command):
    """Takes every option of `Experiment`, and gets them as `experiment`. Its own options replace their namesakes."""

    left_out: tuple[str, ...] = ()

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        own = {parameter.name for parameter in self.params} | {*self.left_out}
        # Values stay text here: `Experiment` checks them, in the same way for files and for Python.
        for name, declared in declared_options().items():
            if name not in own:
                option = _RunOption(
                    [flag(name)],
                    metavar=declared.metavar or None,
                    is_flag=None if declared.metavar else True,
                    multiple=declared.repeats,
                    help=declared.help + " Repeatable." * declared.repeats,
                )
                option.section = declared.section
                self.params.append(option)
        if "config" not in own:
            self.params.append(_RunOption(["--config"], metavar="FILE.toml", help="Options from a file; these win."))

    def invoke(self, ctx: click.Context) -> Any:
        names = [parameter.name for parameter in self.params if isinstance(parameter, _RunOption) and parameter.name]
        values = {name: ctx.params.pop(name) for name in names}
        ctx.params["experiment"] = self.gather(
            {name: value for name, value in values.items() if value not in (None, False, ())}
        )
        return super().invoke(ctx)

    def gather(self, given: dict[str, Any]) -> object:
        return Experiment.of(**given)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Several options as one decorator."""

    def add(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return add
