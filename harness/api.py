"""The Python interface, for notebooks and scripts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import pandas as pd

from cilbench.engine.classifier import load
from cilbench.experiments.experiment import Experiment
from cilbench.experiments.grid import raise_failures, run_plans
from cilbench.experiments.planning import make_plans
from cilbench.messages import show_messages
from cilbench.methods.registry import MethodType, reference_to
from cilbench.protocols.datasets import Augment
from cilbench.protocols.memory import Count
from cilbench.reporting.columns import COLUMNS
from cilbench.reporting.records import Compile, Precision, Record, finished_records

__all__ = ["load", "results", "run"]


class Options(TypedDict, total=False):
    """The options of `cilbench run`, with underscores."""

    seeds: int | Sequence[int]
    order_seed: int
    data: str | Path
    config: str | Path
    validation: bool
    out: str | Path
    device: Literal["auto", "cpu", "cuda"]
    precision: Precision
    compile: Compile
    epc: int
    memory_total: int
    budget_mb: float
    count: Count
    backbone: str
    weights: str | Path
    augment: Augment
    cache_side: int
    epochs_scale: float
    set: Mapping[str, Any]
    tracking_uri: str
    jobs: int
    executor: Literal["local", "ray", "slurm"]
    slurm: Mapping[str, Any]


def run(
    methods: str | MethodType | Sequence[str | MethodType] | None = None,
    protocol: str | Sequence[str] | None = None,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Do what `cilbench run` does, and return a row for each method, protocol and seed.

    A mistake raises `UsageError` before any training. Failed runs raise `Failure` once the others have finished.
    """
    show_messages()
    if methods is not None and not isinstance(methods, str):
        given = [methods] if isinstance(methods, type) else methods
        methods = [method if isinstance(method, str) else reference_to(method) for method in given]
    plans = make_plans(Experiment.of(methods=methods, protocol=protocol, **options))
    records = [record for own in run_plans(plans) for record in own]
    raise_failures(records)
    return pd.DataFrame([_row(record, plans[0].experiment.folder) for record in records])


def results(out: str | Path = "results") -> pd.DataFrame:
    """A row for each finished run in a folder."""
    folder = Path(out).expanduser().absolute()
    return pd.DataFrame([_row(record, folder) for record in finished_records(folder)])


def _row(record: Record, out: Path) -> dict[str, Any]:
    setup = record.setup
    return {
        "method": setup.method.name,
        "protocol": setup.protocol.name,
        "seed": setup.seed,
        **{name: column.value(record) for name, column in COLUMNS.items()},
        "curve": [accuracy.top1 for accuracy in record.curve],
        "command": record.command,
        "folder": setup.folder(out),
    }
