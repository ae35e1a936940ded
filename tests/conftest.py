import gc
import json
import os
import signal
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from support import write_npz

from cilbench.cli.main import main

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    os.environ["CILBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["MLFLOW_TRACKING_URI"] = "none"
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


_NEEDS_CUDA = [pytest.mark.on_cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.on_cpu), pytest.param("cuda", marks=_NEEDS_CUDA)])
def device(request):
    """Every test for CUDA runs on the CPU too, so that it cannot rot between visits to a GPU."""
    return request.param


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. The first argument is split at spaces; the others are taken whole."""

    def invoke(command, *arguments):
        capsys.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as leaving:
            main([*command.split(), *map(str, arguments)])
        signal.signal(signal.SIGTERM, handler)
        gc.unfreeze()  # a command may freeze the collector, and Triton would then report leaks after the tests
        return Result(leaving.value.code or 0, *capsys.readouterr())

    return invoke


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Six classes of eight 8 px images."""
    return write_npz(tmp_path_factory.mktemp("data") / "tiny.npz", [8] * 6)
