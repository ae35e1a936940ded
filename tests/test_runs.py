"""`runs`, `remove`, `--force`, and the columns and figures that need more than accuracies."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from records import write_record
from support import QUICK, arrays, mlflow_client

import cilbench
from cilbench.records.record import finished_records
from cilbench.reporting.plots import figures


def command(data, methods="replay"):
    return f"run --methods {methods} --protocol custom_b0_inc3 {QUICK} --data {data}"


def files(root="."):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file() and path.suffix != ".lock"}


def in_mlflow():
    client = mlflow_client(f"sqlite:///{Path.cwd()}/results/mlflow.db")
    return sorted(
        run.info.run_name for run in client.search_runs([each.experiment_id for each in client.search_experiments()])
    )


def test_runs_says_what_became_of_each(cli, tiny):
    Path("mine.py").write_text(
        "from cilbench.methods.replay import Replay\nclass Mine(Replay):\n def loss(s, b): 1 / 0"
    )
    cli(command(tiny, "replay,mine.py:Mine,icarl,wa,der"))
    folders = {row["method"]: Path(row["folder"]) for row in cli("runs --format json").rows}
    for name in ("icarl", "wa"):
        path = folders[name] / "record.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "running"}))
    (folders["der"] / "record.json").write_text("{")
    with FileLock(folders["wa"] / "run.lock"):
        rows = cli("runs --format json").rows
        assert "is running" in cli("remove", folders["replay"], folders["wa"]).err
    assert [row["status"] for row in rows] == ["finished", "failed", "stopped", "running", "damaged"]
    assert rows[1]["cause"].startswith("ZeroDivisionError")
    assert rows[0]["version"] == cli("table --format json").rows[0]["version"]
    assert cli("remove", *(row["id"] for row in rows)).status == 0
    assert "no runs" in cli("runs").err


def test_removing_touches_nothing_else(cli):
    kept, gone, linked = (write_record(method, 50) for method in "abc")
    Path("precious").mkdir()
    Path("precious/thesis.tex").write_text("mine")
    (gone / "link").symlink_to(Path("precious").absolute())
    linked.rename("precious/run")
    linked.symlink_to(Path("precious/run").absolute())
    before = files("precious") | files(kept)
    for name in ("", ".", "..", "results", "results/runs", kept.parent, "precious", "*", f"{gone}/link", "0"):
        assert cli("remove", gone, name).status == 2
    assert cli("remove", gone.name[-12:-6], linked).status == 0
    assert files() == before


def test_mlflow_follows_a_removal_at_once_or_at_the_next_sync(cli, tiny, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    cli(command(tiny), "--seeds", "1,2,3")
    first, second, _ = (row["id"] for row in cli("runs --format json").rows)
    cli("remove", first)
    cli("remove --tracking-uri none", second)
    assert in_mlflow() == ["replay seed 2", "replay seed 3"]
    cli(command(tiny), "--seeds", "1")
    cli("sync")
    assert in_mlflow() == ["replay seed 1", "replay seed 3"]


def test_force_trains_again_from_the_start(cli, tiny):
    cli(command(tiny, "replay,icarl"))
    icarl, replay = finished_records(Path("results"))
    cli(command(tiny, "icarl"), "--force")
    again, untouched = finished_records(Path("results"))
    assert (untouched, again.summary, again.started > icarl.started) == (replay, icarl.summary, True)
    assert [record.tasks[0].stages[0].shared for record in (icarl, again)] == [True, False]


def test_flops_and_peak_memory_against_a_count_by_hand(cli, tiny):
    rows = cli(f"{command(tiny, 'replay,der')} --epochs-scale 0.02 --format json").rows
    replay, der = (
        cli(f"table --methods {row['method']} --columns flops,peak_mb --format json").rows[0] for row in rows
    )
    # ResNet-8 at 8 px: (inputs, outputs, side) of each 3 x 3 convolution.
    layers = [(3, 16, 8), (16, 16, 8), (16, 16, 8), (16, 32, 4), (32, 32, 4), (32, 64, 2), (64, 64, 2)]
    backbone = sum(2 * 9 * inputs * outputs * side**2 for inputs, outputs, side in layers)
    assert (replay["flops"], der["flops"]) == (backbone + 2 * 64 * 6, 2 * backbone + 2 * 128 * 6)
    # Weights, momentum, and what goes into and out of each BatchNorm for 48 images. All else is less than that again.
    least = 4 * (2 * replay["params"] + 48 * sum(2 * outputs * side**2 for _, outputs, side in layers)) / 2**20
    assert least < replay["peak_mb"] < 2 * least


@pytest.fixture
def confusable(cli):
    """Classes that are alike in pairs."""
    data = arrays([8] * 3)
    np.savez("pairs.npz", **{k: np.concatenate([v, v + 3 * (k[0] == "y")]) for k, v in data.items()})
    cli(f"{command('pairs.npz', 'icarl')} --protocol custom_b0_inc2")
    (record,) = finished_records(Path("results"))
    return record, np.load("pairs.npz")


def test_accuracy_with_the_task_known(cli, confusable):
    record, data = confusable
    model = cilbench.load(record.setup.folder(Path("results")))
    scores = model(torch.stack([model.preprocess(image) for image in data["x_test"]]))
    labels = [model.class_names.index(str(label)) for label in data["y_test"]]
    right = [own[label] > own[label ^ 1] for own, label in zip(scores.tolist(), labels, strict=True)]
    (row,) = cli("table --columns task_known --format json").rows
    assert row["task_known"] == pytest.approx(100 * np.mean(right))
    assert row["task_known"] > 50 >= row["last"]


def test_confusion_and_tsne(cli, confusable):
    record, _ = confusable
    ((_, matrix), (_, points)) = figures([record], ["confusion", "tsne"])
    shares = matrix.axes[0].images[0].get_array()
    assert (shares.diagonal().mean(), shares.sum()) == pytest.approx((record.summary.last, 600))
    assert [len(dots.get_offsets()) for dots in points.axes[0].collections] == [3] * 6
    assert len(cli("plot confusion tsne").out.split()) == 4


def test_old_records_show_a_dash(cli):
    write_record("a", 50)
    assert r"A & -- & -- & -- \\" in cli("table --columns flops,peak_mb,task_known --format latex").out
    result = cli("plot tsne")
    assert (result.status, "features.npz is missing" in result.err) == (2, True)


def test_measuring_costs_neither_ends_the_users_profile_nor_loses_a_run(tiny):
    Path("mine.py").write_text(
        "from cilbench.methods.replay import Replay\nclass Mine(Replay):\n"
        "    def features(self, images):\n        assert len(images) > 3\n        return self.backbone(images)"
    )
    with torch.profiler.profile() as profile:
        frame = cilbench.run(
            "mine.py:Mine", "custom_b0_inc6", data=tiny, backbone="resnet8", epochs_scale=0.01, device="cpu"
        )
    assert any("convolution" in event.name for event in profile.events())
    assert (frame["flops"][0], frame["peak_mb"][0], frame["params"][0]) == (None, None, 74_640 + 65 * 6)
