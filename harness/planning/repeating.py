"""The command and the config file that repeat a run."""

import shlex
from pathlib import Path
from typing import Any

import tomli_w

from cilbench.planning.options import Experiment, declared_options, flag, with_paths
from cilbench.planning.plans import Plan
from cilbench.records.record import Setup


def conditions(experiment: Experiment) -> dict[str, Any]:
    """The options that bear on every method's results, where they are not the defaults."""
    names = {name for name, option in declared_options().items() if option.is_condition}
    return experiment.model_dump(mode="json", include=names, exclude_defaults=True)


def command_for(plan: Plan, setup: Setup) -> str:
    words = ["cilbench", "run"]
    for name, value in _options(plan, setup).items():
        words += [flag(name)] if value is True else [flag(name), str(value)]
    for name, value in setup.method.changed.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        words += ["--set", f"{setup.method.name}.{name}={text}"]
    return shlex.join(words)


def config_for(plan: Plan, setup: Setup) -> str:
    """Spells out the defaults too, so that the file repeats the run even after they change."""
    method, protocol = setup.method, setup.protocol
    options = _options(plan, setup) | {"methods": [plan.reference], "seeds": [setup.seed]}
    backbone = plan.experiment.backbone if protocol.own_backbone else protocol.backbone
    options |= {"backbone": backbone, "augment": protocol.augment}
    return as_toml(options | ({"tuned": [method.name]} if method.tuned else {}), {method.name: method.settings})


def as_toml(options: dict[str, Any], settings: dict[str, dict[str, Any]]) -> str:
    """With absolute paths, so that the file can be moved. `settings` holds each method's."""
    tables = {
        method: {name: "none" if value is None else value for name, value in own.items()}  # TOML has no null
        for method, own in settings.items()
    }
    placed = with_paths(options, lambda text: Path(text).expanduser().absolute())
    return tomli_w.dumps(placed | {name: options[name] for name in ("out",) if name in options} | {"set": tables})


def _options(plan: Plan, setup: Setup) -> dict[str, Any]:
    options = {"methods": plan.reference, "protocol": setup.protocol.name, "seeds": setup.seed}
    options |= conditions(plan.experiment) | {"precision": setup.precision}  # its default depends on the machine
    if rule := setup.protocol.exemplars:
        options["epc" if rule.per == "class" else "memory_total"] = rule.count
    return options
