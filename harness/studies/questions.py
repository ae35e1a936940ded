"""Grids with a question: each runs what it needs and ends in one table and its figures."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from cilbench.launch.grid import finished, raise_failures, run_plans
from cilbench.planning.options import MEMORY_OPTIONS, Experiment, assignments, flag
from cilbench.planning.plans import DoesNotFit, Plan, planner
from cilbench.protocols.errors import UsageError
from cilbench.protocols.limits import MAX_RUNS, check_limit
from cilbench.protocols.memory import MB, Count
from cilbench.records.record import Record
from cilbench.records.study import Study
from cilbench.records.table import Table
from cilbench.reporting.comparison import comparison_table
from cilbench.reporting.mlflow_sync import Tracking, mirroring
from cilbench.reporting.plots import figures, save_figures
from cilbench.reporting.render import save_table
from cilbench.reporting.study_tables import AtBudget, budget_table, epc_table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    table: Table
    tex: Path
    records: list[Record]
    """Failed ones included."""


def epc_study(experiment: Experiment, values: Sequence[str]) -> Outcome:
    _check(experiment, values, "--epc", sets_memory=True)
    make_plans = planner()
    plans = [plan for value in values for plan in make_plans(experiment.but(epc=value))]
    plans.sort(key=lambda plan: experiment.methods.index(plan.reference))
    records = _run(plans)
    return _conclude("epc", experiment, epc_table(finished(records)), records, ["epc", "mb"], count="extra")


def budget_study(experiment: Experiment, megabytes: Sequence[str], match: str | None) -> Outcome:
    """With `match`, the budget is what that method holds under the experiment's own exemplar rule."""
    if bool(megabytes) == bool(match):
        raise UsageError("give either --mb A,B,C or --match METHOD")
    _check(experiment, megabytes or [str(match)], "--mb", sets_memory=not match)
    count = experiment.count
    methods = [*experiment.methods, *([match] if match else [])]
    plans = planner()(experiment.but(methods=methods))
    if match:
        model = next(plan for plan in plans if plan.reference == match)
        budgets = [max(task.footprint.counted(count) for task in model.tasks)]
    else:
        budgets = sorted({int((experiment.but(budget_mb=value).budget_mb or 0) * MB) for value in megabytes})

    fitted: dict[tuple[str, int], Plan] = {}
    notes = {}
    for plan, budget in product(plans, budgets):
        try:
            own = fitted[plan.reference, budget] = plan if plan.reference == match else plan.within(budget, count)
            notes[plan.reference, budget] = "saturated" if own.is_saturated else "matched" * (plan.reference == match)
        except DoesNotFit as reason:
            notes[plan.reference, budget] = str(reason)
            log.warning("%s", reason)
    if not fitted:
        raise UsageError(f"no method fits: {next(reversed(notes.values()))}")
    runs = dict(zip(fitted, run_plans(list(fitted.values())), strict=True))
    records = _with_results([record for own in runs.values() for record in own])
    results = [
        AtBudget(plan.kind.name, plan.kind.title, budget, finished(runs.get(key, [])), notes[key])
        for plan, budget in product(plans, budgets)
        if (key := (plan.reference, budget)) not in runs or finished(runs[key])
    ]
    return _conclude("budget", experiment, budget_table(results, count), records, ["mb"])


def stability_study(experiment: Experiment) -> Outcome:
    _check(experiment)
    plans = planner()(experiment)
    if len(plans[0].protocol.tasks) == 1:
        raise UsageError(f"{plans[0].protocol.name} has a single task, and so no old classes")
    records = _run(plans)
    table = comparison_table(finished(records), ("old", "new", "last"))
    table.caption = f"After the last task: the old classes, the new ones, and all of them (Last). {table.caption}"
    return _conclude("stability", experiment, table, records, ["stability"])


def ablation_study(experiment: Experiment, variations: Sequence[str]) -> Outcome:
    """Each of `variations` is METHOD.NAME=A,B: a row for each value, with all else as in the method's own row."""
    _check(experiment)
    make_plans = planner()
    plans = make_plans(experiment)
    for variation in variations:
        ((setting, text),) = assignments(variation).items()
        values = [text] if text.startswith("[") else text.split(",")
        _check(experiment, values, "--vary")
        for value in values:
            varied = make_plans(experiment.but(set=experiment.set | {setting: value.strip()}, tuned=[]))
            plans += [plan for plan in varied if plan.kind.name == setting.partition(".")[0]]
    plans.sort(key=lambda plan: experiment.methods.index(plan.reference))
    records = _run(plans)
    table = comparison_table(finished(records), ("last", "avg", "forgetting"))
    return _conclude("ablation", experiment, table, records, ["curve"])


def _check(experiment: Experiment, values: Sequence[str] = ("",), option: str = "", sets_memory: bool = False) -> None:
    if len(experiment.protocol) > 1:
        raise UsageError("a study takes one protocol")
    if not values:
        raise UsageError(f"{option} needs at least one value")
    check_limit(len(values) * len(experiment.methods) * len(experiment.seeds), MAX_RUNS, "runs in one grid")
    for name in MEMORY_OPTIONS if sets_memory else ():
        if getattr(experiment, name):
            raise UsageError(f"this study sets the exemplar memory through {option}, so {flag(name)} has no place")


def _run(plans: Sequence[Plan]) -> list[Record]:
    return _with_results([record for own in run_plans(plans) for record in own])


def _with_results(records: list[Record]) -> list[Record]:
    if not finished(records):
        raise_failures(records)
    return records


def _conclude(
    kind: str, experiment: Experiment, table: Table, records: list[Record], kinds: list[str], count: Count | None = None
) -> Outcome:
    done, out = finished(records), experiment.folder
    keys = tuple(dict.fromkeys(record.setup.key for record in done))
    study = Study(kind=kind, protocol=done[0].setup.protocol.name, runs=keys, table=table)
    tex = save_table(table, study.folder(experiment.out.expanduser()) / "table")
    save_figures(figures(done, kinds, count or experiment.count), study.folder(out))
    with mirroring(Tracking.of(experiment.tracking_uri, out, experiment.experiment_prefix), [study.folder(out)]):
        study.save(out)
    return Outcome(table, tex, records)
