"""`cilbench runs`: every run in a folder, whatever became of it."""

from contextlib import suppress
from pathlib import Path

from cilbench.protocols.errors import UsageError
from cilbench.records import folders
from cilbench.records.record import Record, read_records
from cilbench.records.table import Table
from cilbench.reporting.cells import cells


def runs_table(out: Path) -> Table:
    found = sorted(read_records(out).items(), key=lambda pair: pair[1].started if pair[1] else "unknown")
    rows = [_row(folder, record) for folder, record in found]
    if not rows:
        raise UsageError(f"no runs in {out}")
    names = [name for name in rows[0] if name != "cause" or any(row["cause"] for row in rows)]
    return Table(
        headers=[name.capitalize() for name in names],
        rows=[cells(*(row[name] or "" if name == "cause" else row[name] for name in names)) for row in rows],
        caption="Times are UTC. `cilbench remove ID` deletes a run; its command continues one that has stopped.",
        data=rows,
        text_columns=len(names),
    )


def _row(folder: Path, record: Record | None) -> dict[str, object]:
    setup = record and record.setup
    return {
        "id": folders.id_of(folder),
        "method": setup and setup.method.name,
        "protocol": folder.parent.name,
        "seed": setup and setup.seed,
        "status": _status(folder, record),
        "started": record and record.started[:19],
        "version": setup and setup.method.version,
        "folder": str(folder),
        "cause": record and record.error,
    }


def _status(folder: Path, record: Record | None) -> str:
    if record is None or record.status != "running":
        return record.status if record else "damaged"
    from filelock import FileLock  # slow to import

    with suppress(OSError), FileLock(folder / folders.LOCK, timeout=0):  # its Timeout is an OSError
        return "stopped"
    return "running"
