import os
from pathlib import Path

import pytest
import torch
from support import QUICK, outcomes, start, wait_until

from cilbench.launch import executors
from cilbench.launch.processes import in_processes, slot_environments
from cilbench.planning import preparation
from cilbench.planning.hardware import Hardware


def command(tiny, scale=0.01):
    return f"run --methods create,der,dsgd --protocol custom_b0_inc2 {QUICK} --epochs-scale {scale} --data {tiny}"


def test_jobs_give_the_results_of_one_process(cli, tiny):
    assert cli(command(tiny), "--jobs", 2).status == 0
    cli(command(tiny), "--out", "alone")
    assert outcomes("results") == outcomes("alone")


def test_gpus_are_dealt_out_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slot_environments(4, "cuda")] == ["3", "5", "3", "5"]


def test_rocms_gpus_are_dealt_out_too(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3,5")
    assert [slot.get("HIP_VISIBLE_DEVICES") for slot in slot_environments(3, "cuda")] == ["3", "5", "3"]


def test_a_ray_cluster_finishes_after_losing_a_node(cli, tiny, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # makes Ray use loopback alone
    # Without this file a head node asks the cloud providers' metadata services where it is.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    cluster_utils = pytest.importorskip("ray.cluster_utils")
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8, "include_dashboard": False}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=node)
    try:
        second = cluster.add_node(**node)
        process = start(command(tiny, 1), "--executor", "ray", env=os.environ | {"RAY_ADDRESS": cluster.address})
        wait_until(lambda: sum(path.stat().st_size > 0 for path in Path().glob("results/runs/*/*/metrics.jsonl")) >= 2)
        cluster.remove_node(second, allow_graceful=False)
        _, messages = process.communicate(timeout=300)
    finally:
        cluster.shutdown()
    assert process.returncode == 0, messages
    cli(command(tiny, 1), "--out", "alone")
    assert outcomes("results") == outcomes("alone")


@pytest.mark.skipif(
    "CILBENCH_TEST_SLURM" not in os.environ, reason="set CILBENCH_TEST_SLURM where jobs may be submitted"
)
def test_slurm(cli, tiny):
    assert cli(command(tiny), "--executor", "slurm", "--slurm", "time=10").status == 0
    cli(command(tiny), "--out", "alone")
    assert outcomes("results") == outcomes("alone")


def test_what_slurm_is_asked_for(cli, tiny, monkeypatch):
    pytest.importorskip("submitit")
    Path("bin").mkdir()
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text('#!/bin/sh\ncp "$1" script\necho "invalid partition" >&2\nexit 1\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    result = cli(command(tiny), "--executor", "slurm", "--device", "cuda", "--jobs", 2, "--slurm", "partition=big")
    assert result.status == 1
    assert "invalid partition" in result.err
    asked = {line.removeprefix("#SBATCH ") for line in Path("script").read_text().splitlines()}
    assert {"--partition=big", "--gres=gpu:1", "--requeue", "--array=0-2%2"} <= asked


def test_after_a_device_side_assert_the_rest_of_a_grid_gets_fresh_processes(cli, tiny, monkeypatch):
    def asserted(*_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    def on_the_cpu(jobs, experiment):
        return in_processes([job.model_copy(update={"device": "cpu"}) for job in jobs], experiment)

    monkeypatch.setattr(preparation, "choose_hardware", lambda *_: Hardware("cuda", "float32", "a stand-in"))
    for name in ("current_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, asserted)
    monkeypatch.setattr(executors, "in_processes", on_the_cpu)
    result = cli(command(tiny).replace(",dsgd", ""))
    assert (result.status, "1 of 2 runs failed" in result.err, len(outcomes("results"))) == (1, True, 1)
