"""MLflow's SQLite file: made whole or not at all, and kept in step with the folder that it lies in."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit
from urllib.request import url2pathname

from cilbench.files import write_bytes
from cilbench.records.record import TUNING_FOLDER

ARTIFACTS_FOLDER = "mlartifacts"
KEY_TAG = "cilbench.key"


def uri_of(database: Path) -> str:
    from sqlalchemy import URL  # slow to import; its releases differ in whether they quote the path

    return URL.create("sqlite", database=str(database.absolute())).render_as_string()


def database_of(uri: str) -> Path | None:
    from sqlalchemy import make_url

    name = make_url(uri).database if uri.startswith("sqlite") else None
    return Path(name).absolute() if name and name != ":memory:" else None


def make_whole(database: Path, initialise: Callable[[str], object]) -> None:
    """MLflow builds its tables in many steps, and cannot go on from the middle. So it does that elsewhere."""
    if _is_in_use(database):
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        initialise(uri_of(fresh := Path(scratch, "mlflow.db")))
        with closing(sqlite3.connect(fresh)) as connection:
            content = connection.serialize()
    database.with_name(f"{database.name}-journal").unlink(missing_ok=True)
    write_bytes(database, content)


def _is_in_use(database: Path) -> bool:
    """The last step of making one adds the default experiment, so one without any holds nothing of anyone's."""
    if not database.is_file():
        return False
    with closing(sqlite3.connect(database)) as connection:
        tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        if tables and "experiments" not in tables:  # not MLflow's
            return any(connection.execute(f'SELECT 1 FROM "{name}"').fetchone() for name in tables)
        return bool(tables and connection.execute("SELECT 1 FROM experiments").fetchone())


def follow_move(database: Path) -> None:
    """MLflow stores absolute links to artifacts. Point those of our runs at where the files now lie."""
    here = database.parent / ARTIFACTS_FOLDER
    places = here, database.parent / TUNING_FOLDER / ARTIFACTS_FOLDER  # where format 1 kept those of trials
    ours = "SELECT run_uuid, experiment_id, artifact_uri FROM runs JOIN tags USING (run_uuid) WHERE key = ?"
    with closing(sqlite3.connect(database)) as connection, connection:
        experiments = set()
        for run, experiment, link in connection.execute(ours, [KEY_TAG]).fetchall():
            if not (link.startswith("file:") and link.endswith(f"/{ARTIFACTS_FOLDER}/{run}/artifacts")):
                continue
            found = next((place for place in places if (place / run).is_dir()), None)
            if found is None and Path(url2pathname(urlsplit(link).path)).is_dir():
                continue  # a database that several output folders share
            experiments.add(experiment)
            if link != (moved := ((found or here) / run / "artifacts").as_uri()):
                connection.execute("UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", [moved, run])
        change = "UPDATE experiments SET artifact_location = ?1 WHERE experiment_id = ?2 AND artifact_location != ?1"
        connection.executemany(change, [(here.as_uri(), experiment) for experiment in experiments])
