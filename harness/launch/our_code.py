"""A copy of cilbench as this command found it, for workers: they start later, and a clone may be edited meanwhile."""

import os
from pathlib import Path

from cilbench.files import write_bytes
from cilbench.protocols.errors import UsageError
from cilbench.protocols.values import digest
from cilbench.sources import OUR_FILES


def workers_path(out: Path) -> str:
    """A PYTHONPATH that starts with the copy. It outlasts the command, as jobs on a cluster may."""
    folder = out / "workers" / digest({name: file.content for name, file in OUR_FILES.items()})[:12]
    if os.pathsep in str(folder):
        raise UsageError(f"workers cannot import from {out}, since its path holds '{os.pathsep}': choose another --out")
    for file in OUR_FILES.values():
        copy = folder / file.relative_path
        if not copy.is_file() or copy.read_bytes() != file.content:
            write_bytes(copy, file.content)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
