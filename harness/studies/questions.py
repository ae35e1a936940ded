"""Grids with a question: each runs what it needs and ends in one table and its figures."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from cilbench.launch.grid import finished, raise_failures, run_plans
from cilbench.planning.options import MEMORY_OPTIONS, Experiment, assignments, flag
from cilbench.planning.plans import DoesNotFit, Plan, Planner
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

Runs = Sequence[Sequence[Record]]
"""The finished records of each plan."""


@dataclass(frozen=True)
class Question:
    kind: str
    plans: list[Plan]
    table: Callable[[Runs], Table]
    figures: list[str]
    count: Count = "total"


@dataclass(frozen=True)
class Outcome:
    table: Table
    tex: Path
    records: list[Record]
    """Failed ones included."""


def answer(question: Question) -> Outcome:
    runs, experiment = run_plans(question.plans), question.plans[0].experiment
    done, out = finished(flat(runs)), experiment.folder
    if not done:
        raise_failures(flat(runs))
    table = question.table([finished(own) for own in runs])
    table.label = f"tab:{question.kind}-{done[0].setup.protocol.name}"
    keys = tuple(dict.fromkeys(record.setup.key for record in done))
    study = Study(kind=question.kind, protocol=done[0].setup.protocol.name, runs=keys, table=table)
    tex = save_table(table, study.folder(experiment.out.expanduser()) / "table")
    save_figures(figures(done, question.figures, question.count), study.folder(out))
    with mirroring(Tracking.of(experiment.tracking_uri, out, experiment.experiment_prefix), [study.folder(out)]):
        study.save(out)
    return Outcome(table, tex, flat(runs))


def flat(runs: Runs) -> list[Record]:
    return [record for own in runs for record in own]


def epc_study(plan: Planner, experiment: Experiment, values: Sequence[object]) -> Question:
    _check(experiment, values, "--epc", sets_memory=True)
    plans = [each for value in values for each in plan(experiment.but(epc=value))]
    plans.sort(key=lambda each: experiment.methods.index(each.reference))
    return Question("epc", plans, lambda runs: epc_table(flat(runs)), ["curve", "epc", "mb"], "extra")


def budget_study(plan: Planner, experiment: Experiment, megabytes: Sequence[object], match: str | None) -> Question:
    """With `match`, the budget is what that method holds under the experiment's own exemplar rule."""
    if bool(megabytes) == bool(match):
        raise UsageError("give either --mb A,B,C or --match METHOD")
    _check(experiment, megabytes or [match], "--mb", sets_memory=not match)
    count = experiment.count
    plans = plan(experiment.but(methods=[*experiment.methods, *([match] if match else [])]))
    if match:
        model = next(each for each in plans if each.reference == match)
        budgets = [max(task.footprint.counted(count) for task in model.tasks)]
    else:
        budgets = sorted({int((experiment.but(budget_mb=value).budget_mb or 0) * MB) for value in megabytes})

    fitted: dict[tuple[str, int], Plan] = {}
    notes = {}
    for each, budget in product(plans, budgets):
        try:
            own = fitted[each.reference, budget] = each if each.reference == match else each.within(budget, count)
            notes[each.reference, budget] = "saturated" if own.is_saturated else "matched" * (each.reference == match)
        except DoesNotFit as reason:
            notes[each.reference, budget] = str(reason)
            log.warning("%s", reason)
    if not fitted:
        raise UsageError(f"no method fits: {next(reversed(notes.values()))}")

    def table(runs: Runs) -> Table:
        done = dict(zip(fitted, runs, strict=True))
        results = [
            AtBudget(each.kind.name, each.kind.title, budget, done.get(key, []), notes[key])
            for each, budget in product(plans, budgets)
            if (key := (each.reference, budget)) not in done or done[key]
        ]
        return budget_table(results, count)

    return Question("budget", list(fitted.values()), table, ["mb"], count)


def stability_study(plan: Planner, experiment: Experiment) -> Question:
    _check(experiment)
    plans = plan(experiment)
    if len(plans[0].protocol.tasks) == 1:
        raise UsageError(f"{plans[0].protocol.name} has a single task, and so no old classes")
    lead = "Accuracy (%) after the last task on the old classes, the new ones and all (Last)."
    return Question(
        "stability", plans, lambda runs: comparison_table(flat(runs), ("old", "new", "last"), lead=lead), ["stability"]
    )


def ablation_study(plan: Planner, experiment: Experiment, variations: Sequence[str]) -> Question:
    """Each of `variations` is METHOD.NAME=A,B: a row for each value, with all else as in the method's own row."""
    _check(experiment)
    plans = plan(experiment)
    for variation in variations:
        ((setting, text),) = assignments(variation).items()
        values = [text] if text.startswith("[") else text.split(",")
        _check(experiment, values, "--vary")
        for value in values:
            varied = plan(experiment.but(set=experiment.set | {setting: value.strip()}, tuned=[]))
            plans += [each for each in varied if each.kind.name == setting.partition(".")[0]]
    plans.sort(key=lambda each: experiment.methods.index(each.reference))
    return Question(
        "ablation", plans, lambda runs: comparison_table(flat(runs), ("last", "avg", "forgetting")), ["curve"]
    )


def _check(
    experiment: Experiment, values: Sequence[object] = ("",), option: str = "", sets_memory: bool = False
) -> None:
    if len(experiment.protocol) > 1:
        raise UsageError("a study takes one protocol")
    if not values:
        raise UsageError(f"{option} needs at least one value")
    check_limit(len(values) * len(experiment.methods) * len(experiment.seeds), MAX_RUNS, "runs in one grid")
    for name in MEMORY_OPTIONS if sets_memory else ():
        if getattr(experiment, name):
            raise UsageError(f"this study sets the exemplar memory through {option}, so {flag(name)} has no place")
