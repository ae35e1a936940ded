"""The copy of the source that `make gpu-check` and `make reproduce` run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT


def git(words):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *words.split()]
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture(autouse=True)
def source():
    for name in ("harness", "methods", "protocols"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, name)
    git("init -q")


def recorded_commit():
    subprocess.run(["make", "--silent", "build/offline"], check=True)
    script = "from cilbench.reuse.commits import our_commit; print((commit := our_commit()) and commit.id)"
    environment = os.environ | {"PYTHONPATH": str(Path("build/offline").absolute())}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()


def test_its_runs_name_the_commit_that_it_was_copied_from():
    git("add .")
    git("commit -qm first")
    assert recorded_commit() == git("rev-parse HEAD")


@pytest.mark.parametrize("changed", ["methods/der.py", "methods/mine.py"])
def test_they_name_none_that_the_source_differs_from(changed):
    git("add .")
    git("commit -qm first")
    with Path(changed).open("a") as file:
        file.write("EDITED = True\n")
    assert recorded_commit() == "None"


def test_they_do_not_name_the_commit_of_a_project_around_the_source():
    git("commit -qm another --allow-empty")
    assert recorded_commit() == "None"
