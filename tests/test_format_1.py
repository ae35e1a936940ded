"""An output folder made by release 0.1.0 opens whole.

data/format-1.tar.xz holds one, with all 19 methods and an outside one, a study, a tuned config and MLflow's database.
Beside it are the data, and the table and scores that that release gave. Its learning rates are almost 0, so that the
models compress to little more than one.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, mlflow_client, weights

import cilbench

MADE_IN = "/tmp/format-1"


@pytest.fixture(autouse=True)
def _unpacked():
    with tarfile.open(ROOT / "tests/data/format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    for path in Path("results").rglob("*.toml"):  # the data and the method's file have moved with it
        path.write_text(path.read_text().replace(MADE_IN, Path.cwd().as_posix()))


def test_the_table_has_the_same_figures(cli):
    expected = json.loads(Path("table.json").read_text())
    columns = "params,last,avg,forgetting,bwt,old,new,top5,head,nme,backbone_params,exemplars,mb,extra_mb,time"
    rows = cli("table --format json --columns", columns).rows
    assert {row["method"] for row in rows} == {row["method"] for row in expected} and len(rows) == 21
    assert [{name: row[name] for name in old if name != "label"} for row, old in zip(rows, expected, strict=True)] == [
        {name: value for name, value in old.items() if name != "label"} for old in expected
    ]
    assert "Study: epc" in Path(cli("report --methods replay,fecam").out.strip()).read_text()


def test_the_models_give_the_same_scores():
    (outside,) = Path("results").glob("runs/*/rebalance*/model.pt")
    torch.save(torch.load(outside) | {"reference": "rebalance.py:Rebalance"}, outside)
    with pytest.raises(cilbench.UsageError, match="trust_code"):
        cilbench.load(outside)
    images, scores = np.load("data.npz")["x_test"], np.load("scores.npz")
    assert len(scores) == 21
    for name, expected in scores.items():
        model = cilbench.load(Path("results/runs/custom_b0_inc2", name), trust_code=name.startswith("rebalance"))
        actual = model(torch.stack([model.preprocess(image) for image in images])).detach()
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4, err_msg=name)


def test_its_configs_repeat_their_runs(cli):
    (old,) = Path("results").glob("runs/*/create*")
    assert "the code has changed" in cli("run --device cpu --config", old / "config.toml").err
    (new,) = set(Path("results").glob("runs/*/create*")) - {old}
    torch.testing.assert_close(weights(new), weights(old), rtol=1e-3, atol=1e-4)
    (row,) = cli("run --device cpu --format json --config", *Path("results").glob("tuned-*.toml")).rows
    assert row["label"] == "LwF (tuned)"


def test_its_database_gains_runs_and_repeats_none(cli, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert cli("sync").status == 0
    cli("run --device cpu --config", *Path("results").glob("runs/*/wa*/config.toml"))
    client = mlflow_client(f"sqlite:///{Path.cwd()}/results/mlflow.db")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert len(runs) == 21 + 1 + 2 + 1  # runs, the study, trials, and the new run
    assert all(Path.cwd().name in run.info.artifact_uri and client.list_artifacts(run.info.run_id) for run in runs)
