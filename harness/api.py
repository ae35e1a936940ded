"""The Python interface, for notebooks and scripts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from cilbench.launch.grid import raise_failures, run_plans
from cilbench.messages import show_messages
from cilbench.methods.core.registry import MethodType
from cilbench.planning.options import Experiment
from cilbench.planning.plans import make_plans
from cilbench.predict import load
from cilbench.records.record import Record, finished_records
from cilbench.reporting.columns import COLUMNS
from cilbench.reuse.methods import reference_to

__all__ = ["load", "results", "run"]


def run(
    methods: str | MethodType | Sequence[str | MethodType] | None = None,
    protocol: str | Sequence[str] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Do what `cilbench run` does, and return a row for each method, protocol and seed.

    The options are the command line's, with underscores. A mistake raises `UsageError` before any training.
    Failed runs raise `Failure` once the others have finished.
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
        "version": setup.method.version,
        "curve": [accuracy.top1 for accuracy in record.curve],
        "command": record.command,
        "folder": setup.folder(out),
    }
