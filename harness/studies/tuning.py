"""The same search for every method, on images held out of the training set.

A trial is an ordinary run, and the sampler is seeded. So the same command proposes the same trials again, finds them
finished, and goes on from there: resuming needs no state of its own.
"""

import logging
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cilbench.files import write_text
from cilbench.launch.grid import finished, raise_failures, run_plans
from cilbench.methods import Range
from cilbench.planning.hardware import choose_hardware
from cilbench.planning.options import MEMORY_OPTIONS, Experiment
from cilbench.planning.plans import Plan, make_plans
from cilbench.planning.repeating import as_toml, conditions
from cilbench.protocols.errors import Diverged, Failure, UsageError
from cilbench.protocols.limits import MAX_RUNS, check_limit
from cilbench.protocols.values import digest
from cilbench.records.record import TUNING_FOLDER
from cilbench.records.table import Table
from cilbench.reporting.cells import cells, number
from cilbench.reporting.columns import COLUMNS
from cilbench.reporting.mlflow_sync import Tracking

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    settings: dict[str, Any]
    score: float | None
    """None if training diverged."""


def tune_methods(experiment: Experiment, trials: int, metric: str) -> tuple[Table, Path]:
    """Returns a summary, and the config file that runs the best settings."""
    if not find_spec("optuna"):
        raise UsageError("tune needs an extra: pip install optuna")
    if len(experiment.protocol) > 1:
        raise UsageError("tune takes one protocol")
    check_limit(trials * len(experiment.methods) * len(experiment.seeds), MAX_RUNS, "runs in one grid")
    tracking = Tracking.of(experiment.tracking_uri, experiment.folder)
    uri = tracking.uri if tracking else "none"
    plans = make_plans(experiment.but(validation=True, out=experiment.out / TUNING_FOLDER, tracking_uri=uri, tuned=[]))
    spaces = [_space(plan) for plan in plans]
    log.info("%s", choose_hardware(experiment, plans[0].protocol))
    data: list[dict[str, Any]] = []
    chosen = {}
    for plan, space in zip(plans, spaces, strict=True):
        name = plan.kind.name
        tried = _search(plan, space, trials if space else 1, metric)
        best = max(tried, key=lambda trial: -1 if trial.score is None else trial.score)
        if best.score is None:
            raise Failure(f"every trial of {name} diverged")
        chosen[name] = _fixed(plan) | best.settings
        data.append(
            {
                "method": name,
                "trials": len(tried),
                "default": tried[0].score,
                "best": best.score,
                "settings": best.settings,
            }
        )

    protocol = plans[0].protocol.name
    kept = experiment.model_dump(mode="json", include={*MEMORY_OPTIONS, "count", "seeds"}, exclude_defaults=True)
    options = (
        {"methods": experiment.methods, "protocol": protocol} | conditions(experiment.but(validation=False)) | kept
    )
    options |= {"out": ".", "tuned": [plan.kind.name for plan, space in zip(plans, spaces, strict=True) if space]}
    path = experiment.out.expanduser() / f"tuned-{protocol}-{digest(options, chosen)[:6]}.toml"
    write_text(path, as_toml(options, chosen))
    rows = [
        cells(
            row["method"],
            _spelled(row["settings"]) or "its defaults",
            row["trials"],
            number(row["default"]),
            number(row["best"]),
        )
        for row in data
    ]
    caption = (
        f"{COLUMNS[metric].header} in % on validation images of {protocol}. The best of many trials is optimistic."
    )
    return Table(["Method", "Best settings", "Trials", "Default", "Best"], rows, caption, data, text_columns=2), path


def _fixed(plan: Plan) -> dict[str, Any]:
    """What the user has set stays out of the search."""
    prefix = f"{plan.kind.name}."
    return {name: value for name, value in plan.config.settings().items() if prefix + name in plan.experiment.set}


def _space(plan: Plan) -> dict[str, Range]:
    space = {name: limits for name, limits in plan.kind.search_space(plan.config).items() if name not in _fixed(plan)}
    for end in (0, 1):  # refuses a range that the method's own settings do not allow
        plan.config.overridden({name: limits[end] for name, limits in space.items()}, plan.kind.name)
    return space


def _search(plan: Plan, space: dict[str, Range], count: int, metric: str) -> list[Trial]:
    import optuna
    from optuna.distributions import FloatDistribution, IntDistribution

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=5))
    distributions = {
        name: IntDistribution(low, high, log)
        if isinstance(low, int) and isinstance(high, int)
        else FloatDistribution(low, high, log)
        for name, (low, high, log) in space.items()
    }
    tried = [_trial(plan, {}, metric)]
    while len(tried) < count:
        asked = study.ask(dict(distributions))
        rounded = {name: type(value)(float(f"{value:.3g}")) for name, value in asked.params.items()}
        tried.append(trial := _trial(plan, rounded, metric))
        study.tell(asked, trial.score or 0.0)
        log.info(
            "%s, trial %d of %d: %s with %s", plan.kind.name, len(tried), count, number(trial.score), _spelled(rounded)
        )
    return tried


def _trial(plan: Plan, settings: dict[str, Any], metric: str) -> Trial:
    (records,) = run_plans([replace(plan, config=plan.config.overridden(settings, plan.kind.name))], quietly=True)
    # Divergence is what a bad setting does; any other failure is not the setting's fault.
    raise_failures([record for record in records if not (record.error or "").startswith(Diverged.__name__)])
    return Trial(settings, COLUMNS[metric].over(records).mean if finished(records) == records else None)


def _spelled(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value:g}" for name, value in settings.items())
