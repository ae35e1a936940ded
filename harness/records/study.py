"""A study on disk: its table in every format and its figures, in a folder that MLflow and reports read."""

import logging
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from cilbench.files import write_text
from cilbench.protocols.values import Value, digest
from cilbench.records.table import Table

log = logging.getLogger(__name__)

STUDY_FILE = "study.json"


class Study(Value):
    kind: str
    protocol: str
    runs: tuple[str, ...]
    """The keys of the runs behind it."""
    table: Table

    @property
    def key(self) -> str:
        return digest(self.kind, self.runs, self.table.caption)[:12]

    def folder(self, out: Path) -> Path:
        return out / "studies" / f"{self.kind}-{self.protocol}-{self.key[:6]}"

    def save(self, out: Path) -> None:
        write_text(self.folder(out) / STUDY_FILE, self.model_dump_json())


def study_folders(out: Path) -> Sequence[Path]:
    return [path.parent for path in sorted(out.glob(f"studies/*/{STUDY_FILE}"))]


def read_study(folder: Path) -> Study | None:
    try:
        return Study.model_validate_json((folder / STUDY_FILE).read_bytes())
    except ValidationError:
        log.warning("%s is damaged and was left out; run the study again to rebuild it", folder / STUDY_FILE)
        return None
