"""A run's metrics as they happen, a line for each moment. MLflow is fed from it, live or afterwards."""

import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from cilbench.records import folders

log = logging.getLogger(__name__)


class _Line(BaseModel):
    time: float
    step: int
    metrics: dict[str, float]


class Journal:
    def __init__(self, folder: Path, size: int = 0) -> None:
        """Keeps the first `size` bytes: what came after a checkpoint is about to happen again."""
        self.path = folder / folders.JOURNAL
        with self.path.open("a+b") as file:
            file.seek(0)
            self.size = file.read(size).rfind(b"\n") + 1  # a power cut may have left less, ending in mid-line
            file.truncate(self.size)

    def add(self, step: int, metrics: Mapping[str, float | None]) -> None:
        known = {name: value for name, value in metrics.items() if value is not None}
        with self.path.open("ab") as file:
            self.size += file.write(f"{json.dumps({'time': time.time(), 'step': step, 'metrics': known})}\n".encode())


def read_journal(folder: Path) -> list[dict[str, Any]]:
    """A damaged line is named, and keeps its place with no metrics."""
    path, lines, damaged = folder / folders.JOURNAL, [], []
    # What follows the last line break is empty, or still being written.
    for number, text in enumerate(path.read_bytes().split(b"\n")[:-1] if path.is_file() else [], start=1):
        try:
            lines.append(_Line.model_validate_json(text).model_dump())
        except ValidationError:
            damaged.append(number)
            lines.append({"time": 0, "step": 0, "metrics": {}})
    if damaged:
        log.warning("%s is damaged: left out %d of its lines, from line %d on", path, len(damaged), damaged[0])
    return lines
