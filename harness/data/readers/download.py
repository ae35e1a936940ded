"""Fetches and unpacks a dataset's archive, once."""

import logging
import shutil
import tarfile
import zipfile
from pathlib import Path

from cilbench.files import cache_folder, filling
from cilbench.protocols.datasets import Archive
from cilbench.protocols.errors import UsageError

log = logging.getLogger(__name__)


def download(archive: Archive) -> Path:
    """The folder that holds the archive's contents."""
    target = cache_folder("downloads") / archive.md5
    if target.is_dir():
        return target
    with filling(target):
        if not target.is_dir():
            packed, partial = _fetch(archive, target.parent), target.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            _unpack(packed, partial)
            partial.rename(target)
            packed.unlink()
    return target


def _unpack(packed: Path, folder: Path) -> None:
    if packed.suffix == ".zip":
        with zipfile.ZipFile(packed) as zipped:
            zipped.extractall(folder)
    else:
        with tarfile.open(packed) as contents:
            contents.extractall(folder, filter="data")


def _fetch(archive: Archive, folder: Path) -> Path:
    import pooch  # pulls in an HTTP stack that most runs never need

    pooch.get_logger().setLevel(logging.WARNING)
    log.info("downloading %s", archive.url)
    try:
        return Path(pooch.retrieve(archive.url, f"md5:{archive.md5}", path=folder, progressbar=True))
    except (OSError, ValueError) as error:
        raise UsageError(f"could not download {archive.url} ({error}); unpack it yourself and pass --data") from None
