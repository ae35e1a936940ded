"""A run, described so that any process can do it."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from cilbench.protocols.values import Frozen
from cilbench.reporting.records import Compile, Record, Setup, read_record


class Job(Frozen):
    """All that another process, or another machine with the same storage, needs to do a run."""

    setup: Setup
    method_reference: str
    store: Path
    weights: Path | None
    out: Path
    device: Literal["cpu", "cuda"]
    compile: Compile
    class_names: tuple[str, ...]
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
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            environment={},
        )
