"""`record.json`, the truth about a run. Metrics, tables, plots and MLflow all derive from it."""

import gc
import json
import logging
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from cilbench.files import write_text
from cilbench.protocols.errors import UsageError, first_problem
from cilbench.protocols.memory import Footprint
from cilbench.protocols.metrics import Accuracy, Summary, summarise
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.values import Value, digest
from cilbench.records import folders

log = logging.getLogger(__name__)

FORMAT = 2
"""Format 2 only added fields, so a record of format 1 opens as it is."""
TUNING_FOLDER = "tuning"
"""Trials have an output folder of their own inside the user's, which keeps them out of its tables."""
Precision = Literal["float32", "bf16"]
Compile = Literal["off", "kernels", "graphs"]


class MethodSetup(Value):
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
    """A hash of all the code that computes the result. In format 1, of the method's own files alone."""
    version: str = Field(default_factory=lambda fields: fields.get("code", "")[:6])
    """That hash as tables show it."""
    stages: str | None = None
    """A hash of every stage's recipe, in case one does not come from the settings."""
    entry: str | None = None
    """An outside method's `module:Class` in the run's copy of its code, or "memory" for a class from a notebook."""
    notes: tuple[str, ...] = ()
    """Where the defaults depart from their source."""


class DataSetup(Value):
    name: str | None
    """The last part of `--data`, if it was given."""
    split: str
    validation: bool
    train_images: int
    test_images: int
    fingerprint: str
    layout: str | None = None
    in_both: int | None = None
    """The test images that are also training images."""
    subset: str | None = None
    """The name of the file that picked its classes."""
    order: str | None = None
    """The name of the file that ordered them, or "natural"."""


class Setup(Value):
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
            "method": self.method.model_dump(include={"name", "settings", "code", "stages"}, exclude_defaults=True),
            "protocol": self.protocol.model_dump(exclude_defaults=True),
            "data": self.data.fingerprint,
            "epochs_scale": self.epochs_scale,
            "precision": self.precision,
        }

    @property
    def class_order_seed(self) -> int:
        return self.seed if self.order_seed is None else self.order_seed

    @property
    def seeds(self) -> tuple[int, int]:
        return self.seed, self.class_order_seed

    @property
    def key(self) -> str:
        return digest(self.conditions(), self.seed, self.class_order_seed)[:12]

    @property
    def folder_stem(self) -> str:
        return "".join(letter if letter.isalnum() else "-" for letter in self.method.name)[:60] + "-seed"

    def folder(self, out: Path) -> Path:
        return out / "runs" / self.protocol.name / f"{self.folder_stem}{self.seed}-{self.key}"

    @property
    def label(self) -> str:
        return f"{self.method.name} on {self.protocol.name}, seed {self.seed}"


class StageResult(Value):
    name: str
    images: int
    epochs: int
    seconds: float
    peak_bytes: int | None = None
    """The most that the method, its optimiser and one step held in tensors."""
    shared: bool = False
    """Taken from an equal stage of another run, whose time `seconds` then is."""


class TaskResult(Value):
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


class Commit(Value):
    id: str
    uncommitted: bool
    """Whether the files differed from it."""


class Record(Value):
    format: Literal[1, 2] = 2
    status: Literal["running", "finished", "failed"]
    error: str | None = None
    setup: Setup
    command: str
    class_names: tuple[str, ...] = Field(repr=False)
    """In the class order, so indexed by label."""
    started: str
    asked_again: str | None = None
    """When a command went back to this version of the method from a later one."""
    commits: dict[str, Commit] = {}
    """Those of `cilbench` and of an outside `method`, where they came from git."""
    environment: dict[str, Any]
    earlier_environments: tuple[dict[str, Any], ...] = ()
    """Where it began, if it was continued with other hardware, threads or compilation."""
    uses_backbone: bool | None = None
    """Whether the method predicts with the protocol's backbone."""
    flops: int | None = None
    """To predict one image after the last task."""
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
    def lineage(self) -> tuple[str, str]:
        """What the versions of one method have in common: its name, and for one from a file `file.py:Class`."""
        found = re.search(r"--methods '?(?:.*?[/\\])??([^/\\]+?\.py:\w+)'? --protocol", self.command)
        return self.setup.method.name, found[1] if found else ""

    @property
    def last_wanted(self) -> str:
        return self.asked_again or self.started

    @property
    def peak_bytes(self) -> int | None:
        return max((stage.peak_bytes or 0 for task in self.tasks for stage in task.stages), default=0) or None

    def retitled(self, title: str) -> Self:
        method = self.setup.method.model_copy(update={"title": title})
        return self.model_copy(update={"setup": self.setup.model_copy(update={"method": method})})

    @property
    def has_own_network(self) -> bool:
        return not self.footprint.backbone_params if self.uses_backbone is None else not self.uses_backbone

    @property
    def seconds(self) -> float:
        return sum(task.seconds for task in self.tasks)

    def finished(
        self, tasks: list[TaskResult], uses_backbone: bool | None = None, flops: int | None = None
    ) -> "Record":
        summary = summarise(headline_curve(self.setup, tasks))
        results = {"tasks": tuple(tasks), "summary": summary, "uses_backbone": uses_backbone, "flops": flops}
        return self.model_copy(update={"status": "finished", **results})

    def save(self, folder: Path) -> None:
        write_text(folder / folders.RECORD, self.model_dump_json() + "\n")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def headline_curve(setup: Setup, tasks: Sequence[TaskResult]) -> list[Accuracy]:
    return [task.nme if setup.method.headline == "nme" and task.nme else task.head for task in tasks]


def read_record(folder: Path) -> Record | None:
    """The folder's record. A damaged one is named and counts as absent."""
    path = folder / folders.RECORD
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
            raise UsageError(
                f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade it"
            ) from None
        log.warning("the record %s is damaged and was left out (%s)", path, first_problem(error)[:120])
    return None


def run_folders(out: Path) -> Iterator[Path]:
    return (path.parent for path in sorted(out.glob(f"runs/*/*/{folders.RECORD}")))


def read_records(out: Path) -> dict[Path, Record | None]:
    """By their folders."""
    # Records hold no cycles, and the collector would otherwise walk all those read so far, again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return {folder: read_record(folder) for folder in run_folders(out)}
    finally:
        if was_collecting:
            gc.enable()


def finished_records(out: Path) -> list[Record]:
    records = [record for record in read_records(out).values() if record]
    if left_out := sum(record.status != "finished" for record in records):
        log.warning("left out %d failed or unfinished runs; `cilbench runs` lists them", left_out)
    return [record for record in records if record.status == "finished"]
