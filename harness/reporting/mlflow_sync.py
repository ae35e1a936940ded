"""Keeps MLflow up to date beside the training, never in its way."""

import logging
import os
import re
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from cilbench.files import write_text
from cilbench.protocols.errors import Failure, UsageError
from cilbench.protocols.values import digest
from cilbench.records.record import TUNING_FOLDER, Record, run_folders
from cilbench.records.study import study_folders
from cilbench.reporting.mlflow_database import uri_of
from cilbench.reporting.mlflow_writer import Removal, Writer, mlflow_settings

log = logging.getLogger(__name__)

_REMOVED_FOLDER = "removed"
_SECONDS_BETWEEN_UPLOADS = 5
_PATIENCE_SECONDS = 20
"""How long a finished command waits for an upload that makes no progress."""


@dataclass(frozen=True)
class Tracking:
    """Where an output folder's runs go."""

    uri: str = field(repr=False)
    out: Path
    prefix: str = ""

    @classmethod
    def of(cls, given: str | None, out: Path, prefix: str = "") -> Self | None:
        """The option, else MLFLOW_TRACKING_URI, else SQLite in the output folder. None switches tracking off."""
        uri = given or os.environ.get("MLFLOW_TRACKING_URI") or uri_of(out / "mlflow.db")
        # MLflow would take it for a folder, and name that in its errors.
        if "@" in uri and not re.match(r"[\w+.-]+://|[/.~]|[A-Za-z]:\\", uri):
            raise UsageError("the tracking URI lacks its scheme: start it with http:// or https://")
        return None if uri.lower() == "none" else cls(uri, out.absolute(), prefix)

    def without_credentials(self, text: str) -> str:
        """`text` less the user name, password and query of the URI, however it spells them."""
        authority = None if self.uri.startswith("sqlite") else re.search(r"://(.*)@", self.uri)
        secrets = [authority[1], authority[1].partition(":")[2]] if authority else []
        # A password with one of these in it is cut there by whatever parses the URI, and its parts quoted.
        secrets += [part for secret in secrets[1:] for part in re.split("[/?#@:]", secret) if len(part) > 2]
        for secret in filter(None, [*secrets, self.uri.partition("?")[2]]):
            text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text

    def how_to_view(self) -> str:
        shown = self.without_credentials(self.uri)
        if not shown.startswith(("sqlite", "postgres", "mysql", "mssql", "file", "/", ".")):
            return shown
        program = "mlflow" if shutil.which("mlflow") else str(Path(sys.executable).with_name("mlflow"))
        return f"MLFLOW_DISABLE_TELEMETRY=true {shlex.join([program, 'ui', '--backend-store-uri', shown])}"

    def writer(self) -> Writer:
        return Writer(self.uri, self.out, self.prefix)

    def cause(self, error: Exception) -> str:
        first_line = self.without_credentials(str(error)).strip().partition("\n")[0][:200]
        return f"cannot write to MLflow at {self.without_credentials(self.uri)} ({first_line})"


def sync(tracking: Tracking | None) -> int:
    """Upload whatever is missing, and return how many runs and studies there are to upload."""
    if tracking is None:
        raise UsageError("sync needs a tracking URI, not none")
    out = tracking.out
    folders = [*run_folders(out), *run_folders(out / TUNING_FOLDER), *study_folders(out)]
    removed = sorted((out / _REMOVED_FOLDER).glob("*.json"))
    if not folders and not removed:
        raise UsageError(f"no runs in {out}")
    with mlflow_settings():
        try:
            writer = tracking.writer()
            for path in removed:
                writer.delete(Removal.model_validate_json(path.read_bytes()))
                path.unlink()
            for folder in folders:
                writer.upload(folder)
        except Exception as error:
            raise Failure(tracking.cause(error)) from None
    return len(folders)


def forget(tracking: Tracking | None, out: Path, records: Sequence[Record]) -> None:
    """Deletes the runs in MLflow or, if that is out of reach, leaves word for `sync`."""
    removals = [Removal.of(record) for record in records]
    if tracking is None and not (out / "mlflow.db").is_file():
        return
    if tracking:
        with mlflow_settings():
            try:
                writer = tracking.writer()
                while removals:
                    writer.delete(removals[-1])
                    removals.pop()
            except Exception as error:
                log.warning("%s; `cilbench sync` will delete the runs there", tracking.cause(error))
    for removal in removals:
        write_text(out / _REMOVED_FOLDER / f"{digest(removal)[:12]}.json", removal.model_dump_json())


@contextmanager
def mirroring(tracking: Tracking | None, folders: Sequence[Path]) -> Iterator[None]:
    """Uploads the folders from another thread while the block runs, and once more when it ends."""
    if tracking is None:
        yield
        return
    with mlflow_settings():
        uploader = _Uploader(tracking, folders)
        uploader.start()
        try:
            yield
        finally:
            uploader.close()


class _Uploader(threading.Thread):
    def __init__(self, tracking: Tracking, folders: Sequence[Path]) -> None:
        super().__init__(daemon=True)
        self.tracking, self.writer, self.folders = tracking, tracking.writer(), folders
        self.closing = threading.Event()
        self.problem: str | None = None
        self.last_progress = time.monotonic()

    def run(self) -> None:
        while not self.closing.wait(_SECONDS_BETWEEN_UPLOADS):
            self.upload()
        self.upload()

    def upload(self) -> None:
        try:
            for folder in self.folders:
                self.writer.upload(folder)
                self.last_progress = time.monotonic()
            self.problem = None
        except Exception as error:
            is_news, self.problem = self.problem is None, self.tracking.cause(error)
            if is_news:
                log.warning("%s; the results are safe on disk", self.problem)

    def close(self) -> None:
        self.last_progress = time.monotonic()
        self.closing.set()
        while self.is_alive() and time.monotonic() - self.last_progress < _PATIENCE_SECONDS:
            self.join(0.1)
        if self.problem or self.is_alive():
            log.warning(
                "MLflow is behind; upload the rest with: cilbench sync --out %s", shlex.quote(str(self.tracking.out))
            )
