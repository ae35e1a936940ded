import runpy
from pathlib import Path

import pytest
from support import QUICK, ROOT, unregistered_learning

import cilbench
from cilbench.methods.core.registry import registered

EXAMPLE = ROOT / "docs/examples/rebalance.py"


@pytest.fixture(autouse=True)
def _forget_registered_methods():
    yield
    for name in ("my-method", "rebalance"):
        registered.pop(name, None)


def test_the_guides_example_is_shown_whole_and_learns(cli):
    assert EXAMPLE.read_text() in (ROOT / "docs/extending.md").read_text()
    assert len(EXAMPLE.read_text().splitlines()) < 60
    command = "run --protocol digits_b4_inc2 --set rebalance.kd_weight=2 --format json --methods"
    (row,) = cli(command, f"{EXAMPLE}:Rebalance").rows
    assert row["label"] == "Rebalance (kd_weight=2.0)"
    assert row["last"] > 85


def test_an_entry_point(cli, tiny, monkeypatch):
    Path("plugin-1.0.dist-info").mkdir()
    Path("plugin-1.0.dist-info/METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    Path("plugin-1.0.dist-info/entry_points.txt").write_text("[cilbench.methods]\nmy-method = my_plugin:Rebalance\n")
    Path("my_plugin.py").write_text(EXAMPLE.read_text())
    monkeypatch.syspath_prepend(Path.cwd())
    assert "my-method" in cli("list methods").out
    (row,) = cli(f"run --methods my-method --protocol custom_b0_inc3 {QUICK} --format json --data", tiny).rows
    assert row["method"] == "my-method"
    assert next(Path("results").glob("runs/*/*/code/my_plugin.py")).read_text() == EXAMPLE.read_text()


def test_the_python_interface(tiny):
    mine = runpy.run_path(str(EXAMPLE))["Rebalance"]
    options = {"data": tiny, "backbone": "resnet8", "epochs_scale": 0.01, "seeds": [1, 2]}
    frame = cilbench.run([mine, "replay"], "custom_b0_inc3", **options)
    assert frame[["method", "seed"]].to_numpy().tolist() == [
        ["rebalance", 1],
        ["rebalance", 2],
        ["replay", 1],
        ["replay", 2],
    ]
    assert frame["last"].tolist() == [curve[-1] for curve in frame["curve"]]
    assert cilbench.results().equals(frame)
    with pytest.raises(cilbench.UsageError, match="other processes cannot import"):
        cilbench.run(mine, "custom_b0_inc3", jobs=2, **options)
    with pytest.raises(cilbench.UsageError, match="did you mean 'epc'"):
        cilbench.run("replay", "digits_b0_inc2", epcs=3)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Mine(:", "SyntaxError"),
        ("class Mine: pass", "not a subclass"),
        ("from cilbench.methods import Method\nclass Mien(Method): pass", "did you mean 'Mien'?"),
        ("from cilbench.methods import Method\nclass Mine(Method): pass", "must define grow and stages"),
        ("from cilbench.methods import *\n@register('create')\nclass Mine(Method): pass", "built-in"),
    ],
)
def test_a_bad_method_file_is_named(cli, source, message):
    Path("mine.py").write_text(source)
    result = cli("run --methods mine.py:Mine --protocol digits_b0_inc2")
    assert result.status == 2
    assert message in result.err


def test_state_outside_the_state_dict_is_noticed(tiny, monkeypatch):
    """The contract's check can fail."""
    Path("mine.py").write_text(
        "from cilbench.methods.replay import Replay\n"
        "class Mine(Replay):\n    def finish(self, task):\n        self.centre = self.head.weight.mean(0)\n"
    )
    assert unregistered_learning("mine.py:Mine", tiny, monkeypatch) == {".centre"}
