"""`cilbench list`."""

import inspect

import click
from pydantic import BaseModel

from cilbench.cli.options import format_option
from cilbench.planning.options import Experiment
from cilbench.protocols.datasets import CUSTOM, DATASETS
from cilbench.protocols.errors import UsageError, unknown
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.schedule import Schedule, standard_protocols
from cilbench.records.table import Table
from cilbench.reporting.cells import Format, cells


@click.command("list")
@click.argument("what", required=False)
@click.option("--protocol", metavar="NAME", default="cifar100_b50_inc10", help="Whose defaults to show for a method.")
@click.option("--data", metavar="PATH", help="The data of a custom protocol.")
@click.option("--backbone", metavar="NAME", help="Instead of the protocol's.")
@format_option
def list_command(what: str | None, protocol: str, data: str | None, backbone: str | None, format: Format) -> None:
    """Show the methods, datasets, standard protocols and backbones, or one method's settings.

    WHAT is methods, datasets, protocols, backbones, or a method.
    """
    from cilbench.reporting.render import print_table

    topics = {"methods": _methods, "datasets": _datasets, "protocols": _protocols, "backbones": _backbones}
    if what is None and format in ("csv", "json"):
        raise UsageError(f"--format {format} needs one of: {', '.join(topics)}, or a method")
    if what is None or what in topics:
        for topic in [what] if what else topics:
            print_table(topics[topic](), format)
            print(end="" if what else "\n")
        return
    from cilbench.reuse.methods import method_names

    if ".py" not in what and what.lower() not in map(str.lower, method_names()):
        raise unknown("topic or method", what, [*topics, *method_names()])
    print_table(_settings(Experiment.of(methods=what, protocol=protocol, data=data, backbone=backbone)), format)


def _table(headers: list[str], rows: list[list[object]], caption: str) -> Table:
    data = [{header.lower(): value for header, value in zip(headers, row, strict=True)} for row in rows]
    return Table(headers, [cells(*row) for row in rows], caption, data, text_columns=len(headers))


def _methods() -> Table:
    from cilbench.reuse.methods import fix_method, method_names

    kinds = {name: fix_method(name).kind for name in method_names()}
    rows: list[list[object]] = [
        [name, kind.keeps, (kind.__doc__ or "").partition("\n")[0]] for name, kind in kinds.items()
    ]
    return _table(["Method", "Keeps", "Idea"], rows, "`cilbench list METHOD` shows a method's settings.")


def _datasets() -> Table:
    rows: list[list[object]] = [
        [
            name,
            facts.classes,
            facts.side,
            "built in" if facts.is_built_in else "download" if facts.archive else "--data",
        ]
        for name, facts in DATASETS.items()
    ]
    rows.append([CUSTOM, "as found", "its own up to 224", "--data"])
    return _table(["Dataset", "Classes", "Pixels", "From"], rows, "--data replaces any download.")


def _protocols() -> Table:
    schedules = map(Schedule.parse, standard_protocols())
    protocols = [Protocol.standard(schedule, DATASETS[schedule.dataset]) for schedule in schedules]
    rows: list[list[object]] = [[p.name, len(p.tasks), p.backbone, p.augment, str(p.exemplars)] for p in protocols]
    headers = ["Protocol", "Tasks", "Backbone", "Augmentation", "Exemplars"]
    return _table(headers, rows, "Any other <dataset>_b<base>_inc<step> that fits works too.")


def _backbones() -> Table:
    from cilbench.methods.parts.backbones import BACKBONES, backbone_dim

    rows: list[list[object]] = [[name, backbone_dim(name, 32)] for name in BACKBONES]
    return _table(
        ["Backbone", "Features"], rows, "These are trained from scratch; timm:NAME is any of timm's, pre-trained."
    )


def _settings(experiment: Experiment) -> Table:
    from cilbench.planning.plans import make_plans

    plan, *_ = make_plans(experiment)
    meanings = _meanings(plan.config)
    rows: list[list[object]] = [
        [f"{plan.kind.name}.{name}", value, meanings.get(name, "")] for name, value in plan.config.settings().items()
    ]
    caption = f"Defaults on {plan.protocol.name} (recipe: {plan.config.provenance}). Change one with --set NAME=VALUE."
    return _table(["Setting", "Default", "Meaning"], rows, caption)


def _meanings(config: BaseModel) -> dict[str, str]:
    fields = type(config).model_fields.items()
    return {field.alias or name: inspect.cleandoc(field.description or "") for name, field in fields}
