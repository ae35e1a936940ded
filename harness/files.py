"""Where caches live, and writes that a crash cannot leave half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

import platformdirs

from cilbench.protocols.errors import Failure


def cache_folder(name: str) -> Path:
    root = os.environ.get("CILBENCH_CACHE") or platformdirs.user_cache_dir("cilbench")
    return Path(root).expanduser().absolute() / name


@contextmanager
def filling(entry: Path) -> Iterator[None]:
    """The right to write an entry of the cache. Reading needs none, so a filled cache may be read-only."""
    from filelock import FileLock  # slow to import, and `table` has no use for it

    try:
        with FileLock(f"{entry}.lock"):
            yield
    except OSError as error:
        cause = error.strerror or error
        raise Failure(f"cannot write to the cache at {entry}: {cause}; CILBENCH_CACHE names another folder") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())
