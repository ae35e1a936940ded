"""Memory in training: what is estimated, what is used, and what is said when it runs out."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import METHODS, QUICK, VIT_METHODS, grown, on_standard_vit, protocol_of, write_npz

import cilbench
from cilbench.engine.device import cpu_has_bf16
from cilbench.engine.training import Trainer
from cilbench.methods import Train
from cilbench.planning.options import Experiment
from cilbench.planning.peaks import estimated_peak
from cilbench.planning.plans import make_plans
from cilbench.records.record import read_record


def peaks(tasks):
    return [stage.peak_bytes for task in tasks for stage in task.stages]


NATIVE = pytest.mark.skipif(not cpu_has_bf16(), reason="emulated, each convolution unrolls its input into a workspace")


@pytest.mark.parametrize("precision", ["float32", pytest.param("bf16", marks=NATIVE)])
@pytest.mark.parametrize("method", ["create", "beef", "der", "pass"])
def test_the_estimate_is_near_the_measured_peak(method, precision):
    options = {"data": write_npz(Path("data.npz"), [12] * 4, 32), "backbone": "resnet20", "epochs_scale": 0.001}
    options |= {"methods": method, "protocol": "custom_b2_inc2", "precision": precision, "device": "cpu"}
    estimates = peaks(make_plans(Experiment.of(**options))[0].forecast(peaks_in=precision))
    measured = peaks(read_record(cilbench.run(**options).folder[0]).tasks)
    pairs = [(estimate, used) for estimate, used in zip(estimates, measured, strict=True) if estimate]
    assert max(pairs)[0] == pytest.approx(max(measured), rel=0.25)
    assert all(used / 3 < estimate < 1.5 * used for estimate, used in pairs)


def test_beef_holds_one_pass_at_a_time():
    options = {"data": write_npz(Path("data.npz"), [24] * 2, 32), "backbone": "resnet20", "epochs_scale": 0.001}
    frame = cilbench.run("beef,replay", "custom_b0_inc2", precision="float32", device="cpu", **options)
    beef, replay = (read_record(folder).peak_bytes for folder in frame.folder)
    assert beef < 1.2 * replay


HOARDER = """
from pathlib import Path
import torch
from cilbench.methods.replay import Replay

class Hoarder(Replay):
    def finish(self, task):
        print("resident", Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0])
        torch.ones(500 * 2**20, dtype=torch.uint8)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep freed memory")
def test_what_a_task_has_freed_is_not_held_in_the_next(tiny):
    Path("mine.py").write_text(HOARDER)
    words = f"-m cilbench run --methods mine.py:Hoarder --protocol custom_b3_inc3 {QUICK} --device cpu --data".split()
    done = subprocess.run([sys.executable, *words, tiny], capture_output=True, text=True, check=True)
    first, second = (int(line.split()[1]) for line in (done.stdout + done.stderr).splitlines() if "resident" in line)
    assert second - first < 250 * 1024


@pytest.mark.parametrize("name", METHODS)
def test_every_default_recipe_on_cub_and_cifar_fits_16_gb(name):
    room = 14 * 2**30  # such a GPU offers about 15 GiB, and CUDA itself and the images take some
    for protocol in map(protocol_of, ("cub_b0_inc20", "cub_b100_inc20", "cifar100_b0_inc10")):
        protocol = on_standard_vit(protocol) if name in VIT_METHODS else protocol
        for tasks in (1, len(protocol.tasks)):
            method = grown(name, protocol, tasks, device=torch.device("meta"))
            for stage in method.stages(method.task):
                assert not isinstance(stage, Train) or estimated_peak(method, stage, 10_000, "bf16") < room


def test_a_dry_run_shows_the_peaks(cli):
    lines = cli("run --dry-run --methods fecam --protocol cub_b100_inc20 --device cuda --format markdown").out
    first, second, *_ = (line.split("|")[-2].strip() for line in lines.splitlines() if "statistics:" in line)
    assert 5000 < int(first.removesuffix("; -").replace(",", "")) < 8000
    assert second == "-"
    assert "tensors in bf16" in lines


def test_a_loss_that_reads_values_has_no_estimate(cli):
    Path("mine.py").write_text(
        "from cilbench.methods.replay import Replay\n"
        "class Mine(Replay):\n"
        "    def loss(self, batch): return {'ce': self(batch.images).sum() * batch.labels.max().item()}\n"
    )
    lines = cli("run --dry-run --methods mine.py:Mine --protocol digits_b6_inc4 --format markdown").out.splitlines()
    assert [line.split("|")[-2].strip() == "-" for line in lines if " at lr " in line] == [False, True]


@pytest.mark.parametrize("shortage", [torch.OutOfMemoryError("CUDA out of memory."), None])
def test_running_out_names_the_setting(shortage, cli, tiny, monkeypatch):
    step = Trainer.step

    def greedy(trainer, batch):
        if trainer.method.task.index and shortage:
            raise shortage
        torch.empty(trainer.method.task.index * 2**60, dtype=torch.uint8)
        step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", greedy)
    result = cli(f"run --methods beef --protocol custom_b3_inc3 {QUICK} --data", tiny)
    assert result.status == 1
    assert "out of memory in stage 'expand' of task 2: pass --precision bf16, or lower" in result.err
    assert "(--set beef.expand.batch_size=64)" in result.err
