import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import METHODS, QUICK, arrays, mlflow_client, protocol_of

from cilbench.methods.core.registry import built_in
from cilbench.records.record import run_folders

TUNE = f"tune --methods icarl,stuck.py:Stuck --protocol custom_b0_inc3 {QUICK} --set icarl.kd_weight=3 --format json"
STUCK = """
from cilbench.methods import Range, Recipe
from cilbench.methods.replay import Replay, ReplayConfig

class StuckConfig(ReplayConfig):
    base: Recipe = Recipe(epochs=300, lr=1e-9, batch_size=4)

class Stuck(Replay):
    config: StuckConfig
    tunable = {"base.lr": Range(0.003, 0.03)}
"""


@pytest.fixture(autouse=True)
def _a_method_whose_defaults_do_not_learn():
    Path("stuck.py").write_text(STUCK)


def test_tuning_resumes_is_logged_and_feeds_run(cli, tiny):
    cli(TUNE, "--data", tiny, "--trials", 2)
    stamps = {folder: (folder / "record.json").stat().st_mtime_ns for folder in run_folders(Path("results/tuning"))}
    result = cli(TUNE, "--data", tiny, "--trials", 7, "--tracking-uri", "sqlite:///trials.db")
    assert len(stamps) == 4
    assert all((folder / "record.json").stat().st_mtime_ns == stamp for folder, stamp in stamps.items())
    assert [row["trials"] for row in result.rows] == [7, 7]
    assert all(row["best"] >= row["default"] for row in result.rows)
    assert result.rows[1]["best"] > result.rows[1]["default"]
    client = mlflow_client("sqlite:///trials.db")
    assert len(client.search_runs([client.get_experiment_by_name("custom_b0_inc3 (validation)").experiment_id])) == 14

    config = Path(result.err.split()[-1])
    assert tomllib.loads(config.read_text())["set"] == {
        "icarl": {"kd_weight": 3} | result.rows[0]["settings"],
        "stuck": result.rows[1]["settings"],
    }
    cli("run --config", config)
    rows = cli("table --format json").rows
    assert [row["label"] for row in rows] == ["iCaRL (tuned)", "Stuck (tuned)"]
    assert "validation" not in rows[0]["departures"]
    assert "tuned" not in cli("run --set icarl.kd_weight=7 --format json --config", config).rows[0]["label"]


def test_the_test_set_changes_nothing_that_is_picked(cli, tiny):
    data = arrays([8] * 6)
    np.savez("shuffled.npz", **data | {"y_test": np.random.default_rng(0).permutation(data["y_test"])})
    assert (
        cli(TUNE, "--trials", 4, "--data", tiny).rows
        == cli(TUNE, "--trials", 4, "--data", "shuffled.npz", "--out", "b").rows
    )


@pytest.mark.parametrize("method", METHODS)
def test_declared_ranges_are_valid_settings(method):
    kind = built_in(method)
    config = kind.defaults(protocol_of("cifar100_b0_inc10"))
    for name, (low, high, _) in kind.search_space(config).items():
        assert low <= config.settings()[name] <= high
        assert config.overridden({name: high}, method).settings()[name] == high
