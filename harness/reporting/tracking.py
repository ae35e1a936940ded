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
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from cilbench.protocols.errors import Failure, UsageError
from cilbench.reporting.mirror import Mirror
from cilbench.reporting.records import TUNING_FOLDER, run_folders
from cilbench.reporting.study_files import study_folders

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPLOADS = 5
_PATIENCE_SECONDS = 20
"""How long a finished command waits for an upload that makes no progress."""


def tracking_uri(given: str | None, out: Path) -> str | None:
    """The option, else MLFLOW_TRACKING_URI, else SQLite in the output folder. None switches tracking off."""
    uri = given or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{quote(out.absolute().as_posix())}/mlflow.db"
    return None if uri.lower() == "none" else uri


def without_credentials(text: str, uri: str) -> str:
    """`text` less the user name, password and query of `uri`, however it spells them."""
    authority = re.search(r"://(.*)@", uri)
    secrets = [authority[1], authority[1].partition(":")[2]] if authority and not uri.startswith("sqlite") else []
    for secret in filter(None, [*secrets, uri.partition("?")[2]]):
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text


def how_to_view(given: str | None, out: Path) -> str | None:
    uri = tracking_uri(given, out)
    if uri is None:
        return None
    shown = without_credentials(uri, uri)
    if urlsplit(shown).scheme in ("http", "https"):
        return shown
    program = "mlflow" if shutil.which("mlflow") else str(Path(sys.executable).with_name("mlflow"))
    return f"MLFLOW_DISABLE_TELEMETRY=true {shlex.join([program, 'ui', '--backend-store-uri', shown])}"


def sync(given: str | None, out: Path) -> int:
    """Upload whatever is missing, and return how many runs and studies MLflow now holds from `out`."""
    uri = tracking_uri(given, out)
    folders = [*run_folders(out), *run_folders(out / TUNING_FOLDER), *study_folders(out)]
    if uri is None or not folders:
        raise UsageError(f"no runs in {out}" if uri else "sync needs a tracking URI, not none")
    mirror = Mirror(uri, out.absolute())
    try:
        for folder in folders:
            mirror.upload(folder)
    except Exception as error:
        raise Failure(_cause(error, uri)) from None
    return len(folders)


@contextmanager
def mirroring(given: str | None, out: Path, folders: Sequence[Path]) -> Iterator[None]:
    """Uploads the folders from another thread while the block runs, and once more when it ends."""
    uri = tracking_uri(given, out)
    if uri is None:
        yield
        return
    uploader = _Uploader(Mirror(uri, out), folders)
    uploader.start()
    try:
        yield
    finally:
        uploader.close()


class _Uploader(threading.Thread):
    def __init__(self, mirror: Mirror, folders: Sequence[Path]) -> None:
        super().__init__(daemon=True)
        self.mirror, self.folders = mirror, folders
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
                self.mirror.upload(folder)
                self.last_progress = time.monotonic()
            self.problem = None
        except Exception as error:
            is_news, self.problem = self.problem is None, _cause(error, self.mirror.uri)
            if is_news:
                log.warning("%s; the results are safe on disk", self.problem)

    def close(self) -> None:
        self.last_progress = time.monotonic()
        self.closing.set()
        while self.is_alive() and time.monotonic() - self.last_progress < _PATIENCE_SECONDS:
            self.join(0.1)
        if self.problem or self.is_alive():
            log.warning(
                "MLflow is behind; upload the rest with: cilbench sync --out %s", shlex.quote(str(self.mirror.out))
            )


def _cause(error: Exception, uri: str) -> str:
    first_line = without_credentials(str(error), uri).strip().partition("\n")[0][:200]
    return f"cannot write to MLflow at {without_credentials(uri, uri)} ({first_line})"
