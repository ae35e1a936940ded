"""A run, described so that any process can do it."""

from pathlib import Path
from typing import Literal

from pydantic import ConfigDict

from cilbench.protocols.values import Value
from cilbench.records.record import Commit, Compile, Record, Setup, now, read_record
from cilbench.sources import SourceFile

Device = Literal["cpu", "cuda", "mps"]


class Job(Value):
    """All that another process, or another machine with the same storage, needs to do a run."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    setup: Setup
    files: tuple[SourceFile, ...]
    """An outside method's code, as the command found it."""
    backbone_files: tuple[SourceFile, ...]
    store: Path
    weights: Path | None
    out: Path
    device: Device
    compile: Compile
    first_task: str | None
    """Its key among the shared first tasks, if it trains anything there."""
    has_frozen_features: bool
    is_forced: bool
    class_names: tuple[str, ...]
    commits: dict[str, Commit]
    command: str
    config_toml: str
    work: int
    """Images to be shown to the network, for the time remaining."""

    @property
    def folder(self) -> Path:
        return self.setup.folder(self.out)

    def finished_record(self) -> Record | None:
        record = read_record(self.folder)
        return record if record and record.status == "finished" else None

    def new_record(self) -> Record:
        return Record(
            status="running",
            setup=self.setup,
            command=self.command,
            class_names=self.class_names,
            started=now(),
            commits=self.commits,
            environment={},
        )
