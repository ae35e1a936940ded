"""Whatever stops a run, the same command ends with the results of an unbroken one."""

import errno
import json
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
from support import METHODS, QUICK, lean, outcomes, small_backbone, start, wait_until

from cilbench.engine import checkpoints
from cilbench.engine.checkpoints import Checkpoints

BROKEN = """
import os
from cilbench.methods.replay import Replay

class Buggy(Replay):
    def loss(self, batch):
        return {"ce": batch.imags}

class Diverges(Replay):
    def loss(self, batch):
        return {"ce": self.base_loss(batch)["ce"] * float("inf")}

class Greedy(Replay):
    def loss(self, batch):
        return {"ce": batch.images.new_empty(2**60).sum()}

class Killed(Replay):
    def loss(self, batch):
        os.kill(os.getpid(), 9)
"""


def grid(methods, tiny, out="results", scale=0.01):
    options = f"{QUICK} --epochs-scale {scale} --epc 3 --out {out} --data {tiny}"
    return f"run --methods {methods} --protocol custom_b0_inc2 {options}"


def journal_lines():
    return sum(len(path.read_bytes().splitlines()) for path in Path("results").glob("runs/*/*/metrics.jsonl"))


def stop_at_every(nth, monkeypatch):
    offer, count = Checkpoints.offer, iter(range(1, 10**6))

    def stopping(self, state):
        self._signal = None if next(count) % nth else signal.SIGTERM
        offer(self, state)

    monkeypatch.setattr(Checkpoints, "offer", stopping)


@pytest.mark.parametrize("method", METHODS)
def test_stopping_in_the_middle_of_epochs(cli, tiny, method, monkeypatch):
    settings = [row["setting"] for row in cli(f"list {method} --format json").rows]
    small = "".join(f" --set {name}=7" for name in settings if name.endswith("batch_size"))
    small += "".join(f" --set {name}={value}" for name, value in lean(method).items())
    small += f" --backbone {small_backbone(method)}"
    cli(grid(method, tiny, "unbroken") + small)
    stop_at_every(3, monkeypatch)
    statuses = []
    while 0 not in statuses and len(statuses) < 40:
        statuses.append(cli(grid(method, tiny) + small).status)
    assert set(statuses) == {143, 0}
    assert outcomes("results") == outcomes("unbroken")
    assert not list(Path("results").rglob("checkpoint.pt"))


def test_sigkill_in_every_kind_of_stage(cli, tiny):
    command = grid("create,beef,pass", tiny, scale=0.05)
    cli(command, "--out", "unbroken")
    journals = {path.parent.name.split("-")[0]: path for path in Path("unbroken").glob("runs/*/*/metrics.jsonl")}
    lines = [
        (name, json.loads(line))
        for name in ("create", "beef", "pass")
        for line in journals[name].read_text().splitlines()
    ]
    stages = [(name, next(iter(line["metrics"])).split("/")[:2][-1]) for name, line in lines]
    kinds = [("create", "base"), ("create", "learn"), ("create", "balance"), ("beef", "expand"), ("beef", "fuse")]
    rng = random.Random(0)
    moments = [rng.choice([n for n, stage in enumerate(stages) if stage == kind]) for kind in kinds]
    moments.append(stages.index(("pass", "accuracy")))  # its last epoch is over: the prototypes come next
    for moment in sorted(moments):
        process = start(command, env=os.environ | {"CILBENCH_CHECKPOINT_SECONDS": "0"})
        wait_until(lambda moment=moment: journal_lines() >= moment)
        time.sleep(rng.random() * 0.005)
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    assert cli(command).status == 0
    assert outcomes("results") == outcomes("unbroken")


@pytest.mark.parametrize(("number", "jobs"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_saves_and_exits(tiny, number, jobs):
    process = start(
        grid("create", tiny, scale=100), "--jobs", jobs, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_until(lambda: journal_lines() > 3)
    process.send_signal(number)
    _, messages = process.communicate()
    assert (process.returncode, messages.splitlines()[-1]) == (
        128 + number,
        "stopped; the same command continues from here",
    )
    (path,) = Path("results").rglob("checkpoint.pt")
    assert torch.load(path, weights_only=True)["current"]["trainer"]["steps_done"] == journal_lines()


@pytest.mark.parametrize("damage", [lambda data: data[:999], lambda data: data[:99_999] + b"flip" + data[100_003:]])
def test_damaged_files_are_named_and_done_again(cli, tiny, damage, monkeypatch):
    cli(grid("icarl", tiny, "unbroken"))
    with monkeypatch.context() as patch:
        stop_at_every(5, patch)
        cli(grid("icarl", tiny))
    paths = list(Path("results").rglob("*.pt"))
    for path in paths:
        path.write_bytes(damage(path.read_bytes()))
    result = cli(grid("icarl", tiny))
    assert len(paths) == 2
    assert all(f"{path} is damaged" in result.err for path in paths)
    assert outcomes("results") == outcomes("unbroken")


def test_failed_runs_do_not_stop_the_grid(cli, tiny):
    Path("broken.py").write_text(BROKEN)
    result = cli(grid("broken.py:Buggy,broken.py:Diverges,broken.py:Greedy,replay", tiny), "--format", "json")
    assert result.status == 1
    assert [row["method"] for row in json.loads(result.out)] == ["replay"]
    summary = result.err.partition("3 of 4 runs failed")[2]
    assert all(
        cause in summary
        for cause in ("imags", "'ce' became inf in epoch 1 of stage 'learn' in task 2", "out of memory")
    )
    assert [row["method"] for row in cli("table --format json").rows] == ["replay"]
    assert "batch.imags" in next(Path("results").glob("runs/*/buggy*/error.txt")).read_text()


def test_a_killed_process_does_not_stop_the_grid(cli, tiny):
    Path("broken.py").write_text(BROKEN)
    result = cli(grid("broken.py:Killed,replay", tiny), "--jobs", 2)
    assert (result.status, len(outcomes("results"))) == (1, 1)
    assert "killed by signal 9" in result.err


def test_a_full_disk_loses_no_finished_run(cli, tiny, monkeypatch):
    cli(grid("replay,der", tiny, "unbroken"))
    cli(grid("replay", tiny))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        result = cli(grid("replay,der", tiny))
    assert (result.status, len(outcomes("results"))) == (1, 1)
    assert "No space left" in result.err
    assert not list(Path("results").rglob("*.partial"))
    cli(grid("replay,der", tiny))
    assert outcomes("results") == outcomes("unbroken")


def test_two_commands_share_a_folder_without_repeating_work(cli, tiny):
    processes = [start(grid("create,der,dsgd", tiny, scale=0.1)) for _ in range(2)]
    messages = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert messages.count("task 3/3,") == 3
    cli(grid("create,der,dsgd", tiny, "alone", scale=0.1))
    assert outcomes("results") == outcomes("alone")


def test_checkpoints_wait_a_hundred_times_their_cost(monkeypatch):
    clock, saves = [0.0], []

    def slow_save(*_):
        saves.append(clock[0])
        clock[0] += 2

    monkeypatch.setattr(checkpoints, "save_tensors", slow_save)
    monkeypatch.setattr(checkpoints.time, "monotonic", lambda: clock[0])
    saver = Checkpoints(Path("checkpoint.pt"))
    for _ in range(500):
        clock[0] += 1
        saver.offer(dict)
    assert saves == [5, 207, 409]


def test_what_a_method_freezes_between_stages_stays_frozen_after_a_stop(cli, tiny, monkeypatch):
    Path("mine.py").write_text(
        "from cilbench.methods.replay import Replay\nclass Mine(Replay):\n"
        "    def finish(self, task): self.backbone.requires_grad_(False)"
    )
    cli(grid("mine.py:Mine", tiny, "unbroken", 0.03))
    stop_at_every(2, monkeypatch)
    assert any(cli(grid("mine.py:Mine", tiny, scale=0.03)).status == 0 for _ in range(40))
    assert outcomes("results") == outcomes("unbroken")
