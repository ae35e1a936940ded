"""Which edits change a run's key. No list of modules is kept here: a real run shows which ones compute."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import METHODS, ROOT, lean, small_backbone, write_cub

import cilbench
from cilbench.data import store
from cilbench.engine.loop import TaskLoop
from cilbench.methods import Method
from cilbench.methods.core.registry import built_in, built_in_modules
from cilbench.methods.parts import recipes
from cilbench.reuse.code import run_digest
from cilbench.sources import OUR_FILES

BY_PATH = {str(file.path): name for name, file in OUR_FILES.items()}


def hash_after(method, module=None, edit=lambda text: text + b"\nEDITED = 1\n"):
    with pytest.MonkeyPatch.context() as patch:
        if module:
            patch.setitem(OUR_FILES, module, replace(OUR_FILES[module], content=edit(OUR_FILES[module].content)))
        return run_digest([built_in(method).__module__])


def modules_that_compute(monkeypatch, method, **options):
    """Those with a function that runs while images are decoded or the method learns."""
    seen = set()

    def watched(function):
        def call(*arguments):
            sys.setprofile(lambda frame, *_: seen.add(frame.f_code.co_filename))
            try:
                return function(*arguments)
            finally:
                sys.setprofile(None)

        return call

    for owner, name in (
        (Method, "__init__"),
        (TaskLoop, "__init__"),
        (TaskLoop, "run_stages"),
        (TaskLoop, "end_task"),
        (store, "_write_split"),
    ):
        monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    cilbench.run(
        method, "custom_b2_inc1", backbone=small_backbone(method), epochs_scale=0.001, set=lean(method), **options
    )
    return {BY_PATH[path] for path in seen if path in BY_PATH} - {"cilbench.messages"}  # it prints the log


@pytest.mark.parametrize("method", METHODS)
def test_editing_any_module_that_computes_changes_the_key(method, tiny, monkeypatch):
    data = write_cub("large", 3, 2) if method == "replay" else tiny
    modules = modules_that_compute(monkeypatch, method, data=data, augment="strong")
    assert {built_in(method).__module__, "cilbench.engine.evaluation", "cilbench.data.policies"} <= modules
    assert [module for module in modules if hash_after(method, module) == hash_after(method)] == []


def test_editing_reporting_or_another_method_does_not():
    bases = {base.__module__ for base in built_in("wa").__mro__}
    others = [module for module in built_in_modules().values() if module not in bases]
    doors = [name for name in OUR_FILES if name.startswith(("cilbench.reporting", "cilbench.cli", "cilbench.studies"))]
    assert len(others) == len(METHODS) - 2
    assert {hash_after("wa", module) for module in others + doors} == {hash_after("wa")}


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        (b'title = "WA"', b'title = "Weight Aligning"', False),
        (b'title = "WA"', b"", False),
        (b"Zhao et al.", b"Zhao and others", False),
        (b"    def finish", b"\n    # A comment.\n    def finish", False),
        (b'headline = "head"', b'headline = "nme"', True),
        (b"if not task.is_first", b"if task.is_first", True),
        (b"= 2.0", b"= 2.5", True),
    ],
)
def test_titles_and_comments_are_outside_it(old, new, changes):
    assert old in OUR_FILES["cilbench.methods.wa"].content
    assert (hash_after("wa", "cilbench.methods.wa", lambda text: text.replace(old, new)) != hash_after("wa")) == changes


def test_a_recipe_that_bypasses_the_settings_is_in_the_key_all_the_same(tiny, monkeypatch):
    Path("mine.py").write_text(
        "from cilbench.methods import Train\nfrom cilbench.methods.parts import recipes\n"
        "from cilbench.methods.replay import Replay\nclass Mine(Replay):\n"
        "    def stages(self, task): return [Train('all', self.loss, recipes.DIGITS)]"
    )
    for rate in (0.1, 0.2):
        monkeypatch.setattr(recipes, "DIGITS", recipes.DIGITS.but(lr=rate))
        cilbench.run("mine.py:Mine", "custom_b0_inc3", data=tiny, backbone="resnet8", epochs_scale=0.01)
    assert len(cilbench.results()) == 2


def test_only_protocols_and_readers_test_a_datasets_name():
    test = re.compile(
        r"\bdataset(\.name)? *(==|!=|(not )?in [(\[{]|\.startswith)|(==|!=) *(CUSTOM|\"(digits|cub|cifar|imagenet))"
    )
    files = [path for folder in ("harness", "methods") for path in (ROOT / folder).rglob("*.py")]
    assert {path.parent.name for path in files if test.search(path.read_text())} <= {"readers"}
    assert [path.name for path in (ROOT / "methods").rglob("*.py") if "digits" in path.read_text()] == ["recipes.py"]


def test_a_large_cache_is_read_through_only_after_it_was_touched(cli, tiny, monkeypatch):
    monkeypatch.setenv("CILBENCH_CACHE", "cache")
    monkeypatch.setattr(store, "_ALWAYS_CHECKED_BYTES", 0)
    command = f"run --methods replay --protocol custom_b0_inc3 --backbone resnet8 --epochs-scale 0.01 --data {tiny}"
    cli(command)
    with monkeypatch.context() as patch:
        patch.setattr(store, "zlib", None)
        assert cli(command).status == 0
    (path,) = Path("cache").glob("images/*/test.bytes")
    path.write_bytes(bytes(2000) + path.read_bytes()[2000:])
    assert "damaged" in cli(command).err
