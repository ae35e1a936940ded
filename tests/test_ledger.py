"""What `make reproduce` counts as a reproduction."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from records import write_record

from cilbench.protocols.memory import ExemplarRule

ROOT = Path(__file__).parents[1]
COMMAND = (
    "cilbench run --methods create --protocol cifar100_b50_inc10 --seeds 1993 --data 'my files' "
    "--backbone resnet18 --augment strong --precision bf16 --epc 10"
)


def ledger(out):
    command = [sys.executable, ROOT / "benchmarks/ledger.py", out]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def record(last, command=COMMAND, **changes):
    rule = {"exemplars": ExemplarRule(count=10, per="class")}
    path = write_record("create", last, protocol="cifar100_b50_inc10", conditions=rule, **changes) / "record.json"
    own = {"command": command, "environment": {"gpu": "a card", "cpu": "a chip"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))


def gap_and_verdict():
    (line,) = (line for line in ledger("results").splitlines() if "a card" in line)
    assert "| 67.53 / - |" in line
    return line.split(" | ")[4:6]


@pytest.mark.parametrize(
    ("last", "expected"),
    [(65.53, ["-2.00 / -", "yes"]), (65.52, ["-2.01 / -", "**no**"]), (70, ["+2.47 / -", "**no**"])],
)
def test_two_points_either_way_count_as_reproduced(last, expected):
    record(last)
    assert gap_and_verdict() == expected


@pytest.mark.parametrize(
    ("command", "option"),
    [
        (f"{COMMAND} --set create.beta=4", "--set"),
        (f"{COMMAND} --validation", "--validation"),
        (COMMAND.replace("resnet18", "resnet34"), "--backbone"),
        (COMMAND.replace("1993", "7"), "--seeds"),
    ],
)
def test_a_run_under_other_conditions_is_no_reproduction_and_hides_none(command, option):
    record(67.53, command, code="later", started="2027-02-02")
    assert gap_and_verdict() == ["", f"not comparable: other {option}"]
    record(60)
    assert gap_and_verdict() == ["-7.53 / -", "**no**"]


@pytest.mark.parametrize("sizes", [{"train_images": 25_000}, {"test_images": 9_999}])
def test_a_run_on_part_of_the_images_is_no_reproduction(sizes):
    record(67.53, data=sizes)
    assert gap_and_verdict() == ["", "not comparable: other --data"]


def test_the_copy_of_the_data_is_named():
    record(67.53, data={"name": "lossy.npz"})
    assert "| yes | a card, float32 | lossy.npz |" in ledger("results")


def test_the_datas_name_stays_text():
    record(67.53, data={"name": "a|b*"})
    assert r"| a card, float32 | a\|b\* |" in ledger("results")


def test_the_manual_shows_the_ledger_of_the_records():
    assert ledger(ROOT / "results/measured/published") in (ROOT / "docs/reproduction.md").read_text("utf-8")
