"""A run's metrics as they happen, a line for each moment. MLflow is fed from it, live or afterwards."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

JOURNAL_FILE = "metrics.jsonl"


class Journal:
    def __init__(self, folder: Path, size: int = 0) -> None:
        """Keeps the first `size` bytes: what came after a checkpoint is about to happen again."""
        self.path = folder / JOURNAL_FILE
        with self.path.open("a+b") as file:
            file.seek(0)
            self.size = file.read(size).rfind(b"\n") + 1  # a power cut may have left less, ending in mid-line
            file.truncate(self.size)

    def add(self, step: int, metrics: Mapping[str, float | None]) -> None:
        known = {name: value for name, value in metrics.items() if value is not None}
        with self.path.open("ab") as file:
            self.size += file.write(f"{json.dumps({'time': time.time(), 'step': step, 'metrics': known})}\n".encode())


def read_journal(folder: Path, skip: int = 0) -> list[dict[str, Any]]:
    path = folder / JOURNAL_FILE
    # What follows the last line break is empty, or still being written.
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[skip:-1]] if path.is_file() else []
