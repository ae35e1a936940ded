"""Tables about plans, for `--dry-run` and `memory`: known before any training."""

from collections.abc import Sequence
from typing import Any

from cilbench.planning.forecast import StageForecast
from cilbench.planning.hardware import expected_precision
from cilbench.planning.plans import Plan
from cilbench.protocols.memory import COUNTS, MB, MB_NOTE, image_bytes
from cilbench.records.table import Table
from cilbench.reporting.cells import TIMES, cells, number


def dry_run_table(plan: Plan) -> Table:
    def describe(stage: StageForecast) -> str:
        if stage.recipe is None:
            return f"{stage.name}: one pass over {stage.images:,}"
        return f"{stage.name}: {stage.recipe.epochs} {TIMES} {stage.images:,} at lr {stage.recipe.lr:g}"

    def peak(stage: StageForecast) -> str:
        return "-" if stage.peak_bytes is None else f"{stage.peak_bytes / MB:,.0f}"

    protocol, held = plan.protocol, plan.footprint
    precision = expected_precision(plan.experiment, protocol)
    return Table(
        headers=["Task", "Stages (epochs and images)", "Classes", "#P", "Exemplars", "MB", "Peak MB"],
        text_columns=2,
        rows=[
            cells(
                step.task.index + 1,
                "; ".join(map(describe, step.stages)),
                step.task.classes,
                f"{step.footprint.params:,}",
                f"{step.footprint.exemplars:,}",
                number(step.footprint.total_bytes / MB),
                "; ".join(map(peak, step.stages)),
            )
            for step in plan.forecast(peaks_in=precision)
        ],
        caption=(
            f"{plan.kind.name} on {protocol.name}: {held.params:,} parameters, {held.total_bytes / MB:.2f} MB. "
            f"{protocol.backbone} at {protocol.side} px, {protocol.augment} augmentation, exemplars "
            f"{protocol.exemplars or 'none'}{' (saturated)' * plan.is_saturated}. Recipe: {plan.config.provenance}."
            + " Without data, the classes are taken to be equal in size."
            * (plan.source is None)
        ),
        footnote=f"Peak MB: an estimate of each stage's tensors in {precision}, without the data and the libraries.",
        data=[],
    )


def memory_table(plans: Sequence[Plan]) -> Table:
    data = [_memory_row(plan) for plan in plans]
    parts = ("model", "exemplar", "statistic", "total")
    rows = [
        cells(
            plan.kind.title + " (saturated)" * row["saturated"],
            row["protocol"],
            number(row["params"] / 1e6),
            f"{row['exemplars']:,}",
            *(number(row[f"{part}_bytes"] / MB) for part in (*parts, "training")),
            *(number(row[f"{part}_epc"], 1) for part in parts),
        )
        for plan, row in zip(plans, data, strict=True)
    ]
    experiment = plans[0].experiment
    budget = f" Budget: {experiment.budget_mb:g} MB of {COUNTS[experiment.count]}." if experiment.budget_mb else ""
    titles = ["Model", "Exemplars", "Statistics", "Total"]
    return Table(
        headers=["Method", "Protocol", "#P", "Images", *titles, "Training", *titles],
        groups=[("MB", 5), ("As EPC", 4)],
        text_columns=2,
        rows=rows,
        caption=f"Memory held after the last task; #P in millions.{budget}",
        footnote=(
            "Training: teachers and training-only heads, which are not in the total. As EPC: the exemplars per class "
            "that the same bytes would buy."
        ),
        details=MB_NOTE,
        label="tab:memory",
        data=data,
    )


def _memory_row(plan: Plan) -> dict[str, Any]:
    held, rule = plan.footprint, plan.protocol.exemplars
    row: dict[str, Any] = {"method": plan.kind.name, "protocol": plan.protocol.name} | held.model_dump()
    row |= {"extra_bytes": held.extra_bytes, "total_bytes": held.total_bytes, "survey_bytes": held.counted("survey")}
    one_per_class = plan.protocol.classes * image_bytes(plan.protocol.side)
    row |= {f"{part}_epc": row[f"{part}_bytes"] / one_per_class for part in ("model", "exemplar", "statistic", "total")}
    allowed = rule and rule.count * (plan.protocol.classes if rule.per == "class" else 1)
    return row | {"exemplars_allowed": allowed, "saturated": plan.is_saturated}
