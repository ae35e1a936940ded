"""A number comes from the code and settings that it is labelled with. These go through the commands alone."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from support import QUICK, ROOT, arrays, outcomes, same_weights, start, wait_until, weights, write_folders

import cilbench

MINE = """
import torch
import torch.nn.functional as F
from cilbench.methods import *
from cilbench.methods.replay import Replay, ReplayConfig
{top}

class Mine(Replay):
    {body}
"""
SMOOTHED = """def base_loss(self, batch):
        {first}
        return {{"ce": F.cross_entropy(self(batch.images), batch.labels, label_smoothing={smoothing})}}
"""


def write_method(path="mine.py", body="pass", top=""):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(MINE.format(top=top, body=body))


def command(data, methods="mine.py:Mine"):
    return f"run --methods {methods} --protocol custom_b0_inc3 {QUICK} --format json --data {data}"


def records(out="results"):
    return [json.loads(path.read_text()) for path in sorted(Path(out).glob("runs/*/*/record.json"))]


def only_weights(out, pattern="*"):
    (folder,) = Path(out).glob(f"runs/*/{pattern}")
    return weights(folder)


class Clone:
    """A copy of cilbench under git, to edit and to run."""

    def __init__(self):
        self.root = Path("clone/cilbench").absolute()
        shutil.copytree(Path(cilbench.__file__).parent, self.root, ignore=shutil.ignore_patterns("__pycache__"))
        for words in ("init -q", "add .", "-c user.name=a -c user.email=a@example.org commit -qm first"):
            self.git(words)
        self.environment = os.environ | {"PYTHONPATH": str(self.root.parent), "PYTHONDONTWRITEBYTECODE": "1"}

    def git(self, words):
        return subprocess.check_output(["git", *words.split()], cwd=self.root.parent, text=True).strip()

    def edit(self, file, old, new):
        text = (self.root / file).read_text()
        assert old in text
        (self.root / file).write_text(text.replace(old, new))

    def run(self, words):
        process = start(words, env=self.environment)
        _, messages = process.communicate()
        assert process.returncode == 0, messages
        return messages


def test_an_edited_loss_or_head_makes_new_runs_and_says_so(tiny):
    clone, words = Clone(), command(tiny, "icarl,wa,foster,der")
    clone.run(words)
    clone.edit(
        "methods/parts/losses.py", "return F.cross_entropy(scores[:, :k", "return 9 * F.cross_entropy(scores[:, :k"
    )
    clone.edit("methods/parts/heads.py", "self.weight[old_classes:] *= ", "self.weight[old_classes:] *= 0 * ")
    messages = clone.run(words)
    assert len({final for *_, final in outcomes("results").values()}) == 8
    assert messages.count("the code has changed") == 4
    assert messages.rindex("the code has changed") < messages.index("task 1/2")


def test_runs_from_before_and_after_an_edit_of_the_engine_are_kept_apart(cli, tiny):
    clone = Clone()
    clone.run(f"{command(tiny, 'icarl')} --seeds 1")
    clone.edit("engine/herding.py", "argmin", "argmax")
    clone.run(f"{command(tiny, 'icarl')} --seeds 2")
    rows = cli("table --format json --all-versions").rows
    assert [row["n"] for row in rows] == [1, 1]
    assert sorted(row["label"] for row in rows) == sorted(
        f"iCaRL (version {record['setup']['method']['version']})" for record in records()
    )
    commit = clone.git("rev-parse HEAD")
    assert [record["commits"] for record in records()] == [
        {"cilbench": {"id": commit, "uncommitted": edited}} for edited in (False, True)
    ]


def test_a_changed_default_touches_only_the_runs_that_use_it():
    clone, words = Clone(), "run --methods replay,fecam --protocol digits_b8_inc2 --epochs-scale 0.01"
    clone.run(words)
    clone.edit("methods/parts/recipes.py", "lr=0.002", "lr=0.003")
    assert "1 of 2 runs are already finished" in clone.run(words)
    assert [record["setup"]["method"]["name"] for record in records()] == ["fecam", "fecam", "replay"]


def test_workers_run_the_cilbench_that_the_command_started_with(tiny):
    clone = Clone()
    words = f"{command(tiny, 'icarl')} --seeds 1,2,3"
    clone.run(f"{words} --out before")
    process = start(f"{words} --jobs 2", env=clone.environment)
    wait_until(lambda: any(Path("results").glob("runs/*/*")))
    clone.edit("engine/herding.py", "argmin", "argmax")
    process.communicate()
    assert outcomes("results") == outcomes("before")


def test_a_python_that_imported_cilbench_before_an_edit_refuses_to_run():
    clone = Clone()
    script = (
        "import cilbench.methods.icarl as icarl, cilbench\n"
        "open(icarl.__file__, 'a').write('Icarl.headline = \"head\"')\n"
        "cilbench.run('icarl', 'digits_b8_inc2', epochs_scale=0.01)"
    )
    result = subprocess.run([sys.executable, "-c", script], env=clone.environment, capture_output=True, text=True)
    assert "icarl.py has changed since cilbench was imported" in result.stderr


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_method_edited_in_mid_grid_runs_as_it_was(cli, tiny, jobs):
    # Its first steps edit the file and a helper that it imports only then.
    edit = "if os.path.exists('edit'): shutil.copytree('edit', '.', dirs_exist_ok=True)\n        import late"
    for folder, smoothing in ((".", 0.1), ("new", 0.4)):
        write_method(
            f"{folder}/mine.py", SMOOTHED.format(first=edit, smoothing=f"{smoothing} + late.MORE"), "import os, shutil"
        )
        Path(folder, "late.py").write_text(f"MORE = {smoothing}")
    original = Path("mine.py").read_text()
    cli(f"{command(tiny)} --seeds 1,2,3 --out unedited")
    Path("new").rename("edit")
    assert cli(f"{command(tiny)} --seeds 1,2,3 --jobs {jobs}").status == 0
    assert Path("mine.py").read_text() != original
    assert outcomes("results") == outcomes("unedited")
    assert [path.read_text() for path in Path("results").glob("runs/*/*/code/mine.py")] == [original] * 3


@pytest.mark.parametrize(
    ("helper", "top"),
    [
        ("utils.py", "import utils"),
        ("tools/deep/utils.py", "from tools.deep import utils"),
        ("utils.py", "import importlib; utils = importlib.import_module('utils')"),
        ("common/utils.py", "import os, sys; sys.path.insert(0, os.path.dirname(__file__) + '/common'); import utils"),
    ],
)
def test_two_methods_each_import_their_own_helper(cli, tiny, helper, top):
    for folder, smoothing in (("a", 0.1), ("b", 0.6)):
        body = SMOOTHED.format(first="pass", smoothing="utils.SMOOTHING") + f"class {folder.upper()}(Mine): pass"
        write_method(f"{folder}/m.py", body, top)
        Path(folder, helper).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, helper).write_text(f"SMOOTHING = {smoothing}")
    write_method(body=SMOOTHED.format(first="pass", smoothing=0.6))
    path, both = sys.path.copy(), cli(command(tiny, "a/m.py:A,b/m.py:B"))
    assert both.status == 0, both.err
    cli(command(tiny), "--out", "alone")
    assert same_weights(only_weights("results", "b-*"), only_weights("alone"))
    assert (sys.path, "utils" in sys.modules) == (path, False)


def test_a_late_term_of_a_first_task_is_never_shared(cli, tiny):
    top = "class Config(ReplayConfig):\n    weight: float = 0"
    body = """config: Config
    def build(self):
        super().build()
        self.steps = torch.nn.Buffer(torch.zeros(()))
    def base_loss(self, batch):
        self.steps += 1
        late = {"late": self.config.weight * self.head.weight.sum()} if self.steps.tolist() > 1 else {}
        return super().base_loss(batch) | late
    """
    write_method(body=body, top=top)
    cli(command(tiny))
    cli(command(tiny), "--set", "mine.weight=1")
    assert [record["tasks"][0]["stages"][0]["shared"] for record in records()] == [False, False]


def test_a_first_task_continued_under_other_arithmetic_is_not_handed_on(cli):
    words = (
        "run --protocol custom_b0_inc3 --data large.npz --backbone resnet8 --epochs-scale 0.5 --device cpu "
        "--precision float32 --methods"
    )
    np.savez("large.npz", **arrays([4] * 3, side=12))
    one, two = (os.environ | {"OMP_NUM_THREADS": count, "MKL_DYNAMIC": "false"} for count in "12")
    process = start(words, "replay", env=one)
    wait_until(lambda: any(path.stat().st_size for path in Path("results").glob("runs/*/*/metrics.jsonl")))
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert process.returncode == 143
    start(words, "replay", env=two).communicate()
    start(words, "icarl", env=one).communicate()
    icarl, replay = records()
    assert not icarl["tasks"][0]["stages"][0]["shared"]
    assert [each["threads"] for each in (*replay["earlier_environments"], replay["environment"])] == [1, 2]
    assert (icarl["environment"]["device"], icarl["environment"]["precision"]) == ("cpu", "float32")


def test_a_new_title_is_a_new_label_for_the_same_runs(cli, tiny):
    write_method()
    cli(command(tiny), "--seeds", "1,2")
    write_method(body='title = "Ours"')
    assert "already finished" in cli(command(tiny), "--seeds", "2").err
    assert [(row["label"], row["n"]) for row in cli("table --format json").rows] == [("Ours", 2)]


def test_a_renamed_class_folder_renames_the_class(cli):
    write_folders("data", arrays([4] * 3), names=["ant", "bee", "cat"])
    cli(command("data", "replay"))
    for split in ("train", "test"):
        Path("data", split, "bee").rename(Path("data", split, "bumblebee"))
    cli(command("data", "replay"))
    (record,) = records()
    assert sorted(record["class_names"]) == ["ant", "bumblebee", "cat"]


@pytest.mark.parametrize("difference", ["version", "precision"])
def test_two_versions_on_two_protocols_are_never_one_row(cli, tiny, difference):
    write_method()
    cli(command(tiny))
    write_method(body="pass" if difference == "precision" else "def finish(self, task): self.head.bias.zero_()")
    cli(
        command(tiny), "--protocol", "custom_b4_inc2", "--precision", "bf16" if difference == "precision" else "float32"
    )
    assert len({row["label"] for row in cli("table --format json --all-versions").rows}) == 2


@pytest.fixture
def pretrained(tiny):
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pth")
    return "--backbone timm:test_resnet --weights weights.pth"


OWN_RECIPE = "class Config(ReplayConfig):\n    learn: Recipe = Recipe(epochs=50, lr=0.01, optimizer='adam')"


def test_an_authors_recipe_is_used_as_written(cli, pretrained):
    write_method(body="config: Config", top=OWN_RECIPE)
    for options in ("--backbone timm:test_resnet", "--protocol digits_b0_inc2"):
        settings = {row["setting"]: row["default"] for row in cli(f"list mine.py:Mine --format json {options}").rows}
        assert [settings[f"mine.learn.{name}"] for name in ("epochs", "lr", "optimizer")] == [50, 0.01, "adam"]
        assert settings["mine.base.lr"] < 0.1  # ours, which it inherits, still suits the protocol


def test_tables_say_when_our_recipes_were_capped(cli, tiny, pretrained):
    assert (
        "Replay with recipes capped" in cli(f"{command(tiny, 'replay,simplecil')} {pretrained} --format markdown").out
    )


def test_a_backbone_that_its_author_freezes_stays_frozen(cli, tiny, pretrained):
    write_method(body="def build(self):\n        super().build()\n        self.backbone.requires_grad_(False)")
    cli(f"{command(tiny)} {pretrained}")
    given, learnt = torch.load("weights.pth"), only_weights("results")
    assert learnt["head.bias"].any()
    assert all(torch.equal(learnt[f"backbone.layers.{name}"], given[name]) for name in given if "fc." not in name)


def test_creates_own_lambda_is_named(cli, tiny):
    assert "CREATE with lambda 0.025 for the published 1" in cli(command(tiny, "create"), "--format", "markdown").out
    assert "but lambda 0.025" in records()[0]["setup"]["method"]["source"]
    assert "lambda" in cli("run --methods create --protocol cifar10_b0_inc2 --dry-run").out
    assert "lambda" not in cli("run --methods create --protocol cifar100_b0_inc10 --dry-run").out
    assert "0.025" not in cli(command(tiny, "create"), "--format", "markdown", "--set", "create.lambda=1").out


def test_the_manuals_ablation_says_what_it_compares():
    page = (ROOT / "docs/studies.md").read_text()
    assert "CREATE's `lambda` is 0.025" in page.partition("### Ablations")[2]


@pytest.mark.parametrize("keeps_it", [False, True])
def test_a_method_that_ignores_the_protocols_network_is_marked(cli, tiny, keeps_it):
    body = f"""feature_dim = 5
    def build(self):
        {"self.backbone = self.new_backbone()" if keeps_it else "pass"}
        self.own, self.head = torch.nn.Linear(192, 5), LinearHead(5)
    def features(self, images):
        return self.own(images.flatten(1))
    """
    write_method(body=body)
    assert [row["label"] for row in cli(command(tiny, "mine.py:Mine,replay")).rows] == ["Mine (own network)", "Replay"]


def test_damaged_pixels_in_the_cache_are_noticed(cli, tiny, monkeypatch):
    monkeypatch.setenv("CILBENCH_CACHE", "cache")
    cli(command(tiny, "replay"), "--out", "clean")
    (path,) = Path("cache").glob("images/*/test.bytes")
    path.write_bytes(bytes(2000) + path.read_bytes()[2000:])
    assert "damaged" in cli(command(tiny, "replay")).err
    assert outcomes("results") == outcomes("clean")
