import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import METHODS, QUICK, arrays, protocol_of

from cilbench.methods.registry import find_method
from cilbench.reporting.mirror import import_mlflow
from cilbench.reporting.records import run_folders

TUNE = f"tune --methods icarl,create --protocol custom_b0_inc3 {QUICK} --set create.beta=3 --format json"


@pytest.fixture
def hard():
    """Labels that mean nothing, so that trials differ in score."""
    data = arrays([20] * 6)
    data["y_train"] = np.random.default_rng(0).permutation(data["y_train"])
    np.savez("hard.npz", **data)
    return data


def test_tuning_resumes_is_logged_and_feeds_run(cli, hard):
    cli(TUNE, "--data", "hard.npz", "--trials", 2)
    stamps = {folder: (folder / "record.json").stat().st_mtime_ns for folder in run_folders(Path("results/tuning"))}
    result = cli(TUNE, "--data", "hard.npz", "--trials", 7, "--tracking-uri", "sqlite:///trials.db")
    assert len(stamps) == 4
    assert all((folder / "record.json").stat().st_mtime_ns == stamp for folder, stamp in stamps.items())
    assert [row["trials"] for row in result.rows] == [7, 7]
    assert all(row["best"] >= row["default"] for row in result.rows)
    assert any(row["settings"] for row in result.rows)
    client = import_mlflow().MlflowClient("sqlite:///trials.db")
    assert len(client.search_runs([client.get_experiment_by_name("custom_b0_inc3 (validation)").experiment_id])) == 14

    config = Path(result.err.split()[-1])
    assert tomllib.loads(config.read_text())["set"]["create"] == {"beta": 3} | result.rows[1]["settings"]
    cli("run --config", config)
    rows = cli("table --format json").rows
    assert [row["label"] for row in rows] == ["CREATE (tuned)", "iCaRL (tuned)"]
    assert "validation" not in rows[0]["departures"]
    assert "tuned" not in cli("run --set icarl.kd_weight=7 --format json --config", config).rows[0]["label"]


def test_the_test_set_changes_nothing_that_is_picked(cli, hard):
    np.savez("shuffled.npz", **hard | {"y_test": np.random.default_rng(0).permutation(hard["y_test"])})
    assert (
        cli(TUNE, "--trials", 4, "--data", "hard.npz").rows
        == cli(TUNE, "--trials", 4, "--data", "shuffled.npz", "--out", "b").rows
    )


@pytest.mark.parametrize("method", METHODS)
def test_declared_ranges_are_valid_settings(method):
    kind = find_method(method)
    config = kind.defaults(protocol_of("cifar100_b0_inc10"))
    for name, (low, high, _) in kind.search_space(config).items():
        assert low <= config.settings()[name] <= high
        assert config.overridden({name: high}, method).settings()[name] == high
