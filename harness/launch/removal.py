"""`cilbench remove`."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout

from cilbench.protocols.errors import UsageError
from cilbench.records import folders
from cilbench.records.record import read_record, run_folders
from cilbench.reporting.mlflow_sync import Tracking, forget

log = logging.getLogger(__name__)

_SHORTEST_ID = 4


def remove_runs(out: Path, ids: Sequence[str], tracking: Tracking | None) -> None:
    """All of them or, if one is unknown or running, none."""
    known = list(run_folders(out))
    chosen = list(dict.fromkeys(_find(name, known, out) for name in ids))
    with ExitStack() as locks:
        for folder in chosen:
            try:
                locks.enter_context(FileLock(folder / folders.LOCK, timeout=0))
            except Timeout:
                raise UsageError(f"{folders.id_of(folder)} is running: stop its command first") from None
        forget(tracking, out, [record for record in map(read_record, chosen) if record])
        for folder in chosen:
            if not folder.is_symlink():
                (folder / folders.RECORD).unlink()  # first, so that no half-deleted run counts as finished
    for folder in chosen:
        if folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(folder)
        log.info("removed %s", folder)


def _find(name: str, known: Sequence[Path], out: Path) -> Path:
    """By its id, the start of that, or its folder."""
    found = [
        folder
        for folder in known
        if (len(name) >= _SHORTEST_ID and folders.id_of(folder).startswith(name))
        or (folder.name == Path(name).name and (name == folder.name or Path(name).resolve() == folder.resolve()))
    ]
    if len(found) != 1:
        problem = f"names {len(found)} runs" if found else "is not the id of a run"
        raise UsageError(f"'{name}' {problem} in {out}; `cilbench runs` lists them, and --out names another folder")
    return found[0]
