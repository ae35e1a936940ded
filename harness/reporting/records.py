"""`record.json`, the truth about a run. Metrics, tables, plots and MLflow all derive from it."""

import gc
import json
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from cilbench.files import write_text
from cilbench.protocols.errors import UsageError, first_problem
from cilbench.protocols.memory import Footprint
from cilbench.protocols.metrics import Accuracy, Summary, summarise
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.values import Frozen, digest

log = logging.getLogger(__name__)

FORMAT = 1
RECORD_FILE = "record.json"
TUNING_FOLDER = "tuning"
"""Trials have an output folder of their own inside the user's, which keeps them out of its tables."""
Precision = Literal["float32", "bf16"]
Compile = Literal["off", "kernels", "graphs"]


class MethodSetup(Frozen):
    name: str
    title: str
    headline: Literal["head", "nme"]
    source: str
    settings: dict[str, Any]
    """The whole resolved configuration."""
    changed: dict[str, Any]
    """The settings that differ from the defaults."""
    tuned: bool
    code: str
    """A hash of the method's code, blind to comments and layout."""


class DataSetup(Frozen):
    name: str | None
    """The last part of `--data`, if it was given."""
    split: str
    validation: bool
    train_images: int
    test_images: int
    fingerprint: str


class Setup(Frozen):
    """Everything that decides a run's results."""

    method: MethodSetup
    protocol: Protocol
    data: DataSetup
    epochs_scale: float
    precision: Precision
    seed: int
    order_seed: int | None
    """None where the order follows the seed."""

    def conditions(self) -> dict[str, Any]:
        """What runs must share to be averaged: all but the seeds and mere descriptions."""
        return {
            "method": self.method.model_dump(include={"name", "settings", "code"}),
            "protocol": self.protocol.model_dump(exclude_defaults=True),
            "data": self.data.fingerprint,
            "epochs_scale": self.epochs_scale,
            "precision": self.precision,
        }

    @property
    def class_order_seed(self) -> int:
        return self.seed if self.order_seed is None else self.order_seed

    @property
    def key(self) -> str:
        return digest(self.conditions(), self.seed, self.class_order_seed)[:12]

    def folder(self, out: Path) -> Path:
        name = "".join(letter if letter.isalnum() else "-" for letter in self.method.name)[:60]
        return out / "runs" / self.protocol.name / f"{name}-seed{self.seed}-{self.key}"

    @property
    def label(self) -> str:
        return f"{self.method.name} on {self.protocol.name}, seed {self.seed}"


class StageResult(Frozen):
    name: str
    images: int
    epochs: int
    seconds: float
    shared: bool = False
    """Taken from an equal stage of another run, whose time `seconds` then is."""


class TaskResult(Frozen):
    classes: int
    head: Accuracy
    nme: Accuracy | None
    footprint: Footprint
    stages: tuple[StageResult, ...]
    herding_seconds: float
    evaluation_seconds: float

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages) + self.herding_seconds + self.evaluation_seconds


class Record(Frozen):
    format: Literal[1] = 1
    status: Literal["running", "finished", "failed"]
    error: str | None = None
    setup: Setup
    command: str
    class_names: tuple[str, ...] = Field(repr=False)
    """In the class order, so indexed by label."""
    started: str
    environment: dict[str, Any]
    summary: Summary | None = None
    tasks: tuple[TaskResult, ...] = ()

    @model_validator(mode="after")
    def _finished_means_whole(self) -> Self:
        if self.status == "finished" and (self.summary is None or len(self.tasks) != len(self.setup.protocol.tasks)):
            raise ValueError("it is marked as finished but lacks results")
        return self

    @cached_property
    def curve(self) -> list[Accuracy]:
        return headline_curve(self.setup, self.tasks)

    @property
    def footprint(self) -> Footprint:
        return self.tasks[-1].footprint

    @property
    def seconds(self) -> float:
        return sum(task.seconds for task in self.tasks)

    def finished(self, tasks: list[TaskResult]) -> "Record":
        summary = summarise(headline_curve(self.setup, tasks))
        return self.model_copy(update={"status": "finished", "tasks": tuple(tasks), "summary": summary})

    def save(self, folder: Path) -> None:
        write_text(folder / RECORD_FILE, self.model_dump_json() + "\n")


def headline_curve(setup: Setup, tasks: Sequence[TaskResult]) -> list[Accuracy]:
    return [task.nme if setup.method.headline == "nme" and task.nme else task.head for task in tasks]


def read_record(folder: Path) -> Record | None:
    """The folder's record. A damaged one is named and counts as absent."""
    path = folder / RECORD_FILE
    try:
        content = path.read_bytes()
        return Record.model_validate_json(content)
    except FileNotFoundError:
        return None
    except OSError as error:
        log.warning("cannot read the record %s: %s", path, error.strerror)
    except ValidationError as error:
        if any(problem["loc"] == ("format",) for problem in error.errors()):
            version = json.loads(content)["format"]
            raise UsageError(f"{path} has format {version}, and this release reads {FORMAT}: upgrade it") from None
        log.warning("the record %s is damaged and was left out (%s)", path, first_problem(error)[:120])
    return None


def run_folders(out: Path) -> Iterator[Path]:
    return (path.parent for path in sorted(out.glob(f"runs/*/*/{RECORD_FILE}")))


def finished_records(out: Path) -> list[Record]:
    # Records hold no cycles, and the collector would otherwise walk all those read so far, again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        records = [record for record in map(read_record, run_folders(out)) if record]
    finally:
        if was_collecting:
            gc.enable()
    if left_out := sum(record.status != "finished" for record in records):
        log.warning("left out %d failed or unfinished runs", left_out)
    return [record for record in records if record.status == "finished"]
