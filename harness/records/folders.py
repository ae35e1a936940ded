"""The files of a run's folder."""

from pathlib import Path

RECORD = "record.json"
JOURNAL = "metrics.jsonl"
PREDICTIONS = "predictions.npz"
FEATURES = "features.npz"
CONFIG = "config.toml"
MODEL = "model.pt"
CODE = "code"
BACKBONE_CODE = "backbone-code"
CHECKPOINT = "checkpoint.pt"
ERROR = "error.txt"
LOCK = "run.lock"


def id_of(folder: Path) -> str:
    """The run's key, with which its folder's name ends."""
    return folder.name.rpartition("-")[2]
