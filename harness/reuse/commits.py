"""The commit that a file of code belongs to. It tells a reader where to look, and is no part of a run's key."""

import json
import subprocess
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from cilbench.records.record import Commit
from cilbench.sources import OUR_FILES


@cache
def our_commit() -> Commit | None:
    if in_clone := commit_of([file.path for file in OUR_FILES.values()]):
        return in_clone
    origin = json.loads(distribution("cilbench").read_text("direct_url.json") or "{}")  # pip install git+...
    return Commit(id=origin["vcs_info"]["commit_id"], uncommitted=False) if "vcs_info" in origin else None


def commit_of(files: list[Path]) -> Commit | None:
    """None unless git tracks one of them: an environment may lie inside some other project's clone."""
    paths = [path.resolve() for path in files]

    def git(*words: str | Path) -> str:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", *words]
        return subprocess.run(command, cwd=paths[0].parent, capture_output=True, text=True, check=True).stdout.strip()

    try:
        top = Path(git("rev-parse", "--show-toplevel"))
        inside = [path for path in paths if path.is_relative_to(top)]
        if not git("ls-files", "--", *inside):
            return None
        changes = git("status", "--porcelain", "--ignored", "--untracked-files=all", "--", *inside)
        return Commit(id=git("rev-parse", "HEAD"), uncommitted=bool(changes) or inside != paths)
    except (OSError, subprocess.CalledProcessError):
        return None
