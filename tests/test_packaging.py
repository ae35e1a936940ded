import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support import ROOT

PACKAGES = {"harness": "cilbench", "methods": "cilbench/methods", "protocols": "cilbench/protocols"}


def test_the_wheel_holds_every_module_and_data_file():
    for folder in PACKAGES:
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {
        f"{package}/{path.relative_to(folder).as_posix()}"
        for folder, package in PACKAGES.items()
        for path in Path(folder).rglob("*.*")
    }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, name)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
