"""Work is never done twice, and never reused where it would differ."""

import itertools
import linecache
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from support import METHODS, arrays, outcomes, protocol_of

import cilbench
from cilbench.methods.core.registry import built_in
from cilbench.records.record import read_record
from cilbench.reuse.notebook import ClassInMemory

OUTSIDE = """
import torch.nn.functional as F
from cilbench.methods.replay import Replay
from {helper} import SMOOTHING

class Mine(Replay):
    def base_loss(self, batch):
        {extra}
        return {{"ce": F.cross_entropy(self(batch.images), batch.labels, label_smoothing=SMOOTHING)}}
"""


@pytest.fixture
def shared(tiny):
    """Runs one method and says whether its first stage came from an earlier run."""

    def run(method, protocol="custom_b4_inc2", **options):
        options = {"data": tiny, "backbone": "resnet8", "epochs_scale": 0.01, "device": "cpu"} | options
        return read_record(cilbench.run(method, protocol, **options).folder[0]).tasks[0].stages[0].shared

    return run


@pytest.mark.parametrize("method", ["create", "beef", "memo", "nme-cr"])
def test_runs_that_differ_only_in_exemplars_share_a_first_task_with_equal_results(shared, method):
    assert not shared(method)
    assert shared(method, epc=2)
    assert not shared(method, epc=2, out="alone")
    assert outcomes("alone").items() <= outcomes("results").items()


DECLARED = {name: built_in(name).first_task for name in METHODS if built_in(name).first_task}


@pytest.mark.parametrize("method", DECLARED)
def test_a_declared_first_task_is_the_same_whatever_the_other_settings(shared, method):
    partner = next(name for name, group in DECLARED.items() if group == DECLARED[method] and name != method)
    theirs, own = (built_in(name).defaults(protocol_of("custom_b4_inc2")).settings() for name in (partner, method))
    altered = {name: value / 2 if isinstance(value, float) else value for name, value in own.items()}
    altered |= {name: value for name, value in theirs.items() if name.startswith("base.")}
    options = {"protocol": "custom_b4_inc1", "set": {method: altered}}
    assert not shared(partner)
    assert shared(method, **options)
    assert not shared(method, **options, out="alone")
    assert outcomes("alone").items() <= outcomes("results").items()


def test_a_subclass_does_not_inherit_the_declaration(shared):
    Path("mine.py").write_text(
        "from cilbench.methods.replay import Replay\n"
        "class Mine(Replay):\n    def features(self, images):\n        return 2 * self.backbone(images)\n"
    )
    shared("replay")
    assert not shared("mine.py:Mine")


def test_a_method_that_reads_the_exemplar_rule_shares_nothing_across_rules(shared):
    Path("helper.py").write_text("SMOOTHING = 0")
    Path("mine.py").write_text(OUTSIDE.format(helper="helper", extra="SMOOTHING = 1 / self.protocol.exemplars.count"))
    assert not shared("mine.py:Mine")
    assert not shared("mine.py:Mine", epc=2)


def test_a_first_task_on_a_balanced_pool_is_not_shared_across_rules(shared):
    Path("mine.py").write_text(
        "from cilbench.methods import Pool, Train\nfrom cilbench.methods.replay import Replay\n"
        "class Mine(Replay):\n    def stages(self, task):\n"
        "        return [Train('base', self.loss, self.config.base, data=Pool.BALANCED_RANDOM)]\n"
    )
    assert not shared("mine.py:Mine", epc=3)
    assert not shared("mine.py:Mine", epc=2)


@pytest.mark.parametrize(
    "options",
    [
        {"seeds": 2, "order_seed": 1993},
        {"order_seed": 2},
        {"backbone": "resnet14"},
        {"augment": "cutout"},
        {"precision": "bf16"},
        {"epochs_scale": 0.02},
        {"validation": True},
        {"data": "other.npz"},
        {"set": {"create.base.weight_decay": 0}},
        {"set": {"create.lambda": 0.5}},
        {"set": {"create.beta": 2.001}},
        {"set": {"create.latent": 8}},
    ],
    ids=str,
)
def test_a_different_first_task_is_not(shared, options):
    data = arrays([8] * 6)
    data["x_train"][:, 0, 0, 0] ^= 1
    np.savez("other.npz", **data)
    shared("create")
    assert not shared("create", **options)


def test_a_finished_run_is_skipped(tiny):
    def run():
        frame = cilbench.run(
            "fecam", "custom_b4_inc2", data=tiny, backbone="resnet8", epochs_scale=0.01, epc=next(epcs)
        )
        return (frame.folder[0] / "record.json").stat().st_mtime_ns

    epcs = iter([1, 2])  # which a method without exemplars does not notice
    assert run() == run()


def test_an_outside_methods_code_is_part_of_the_key(shared):
    def write(helper, smoothing, extra="pass"):
        Path(f"{helper}.py").write_text(f"SMOOTHING = {smoothing}")
        Path("mine.py").write_text(OUTSIDE.format(helper=helper, extra=extra))

    write("sharing_helper", 0.1)
    assert not shared("mine.py:Mine")
    assert shared("mine.py:Mine", epc=2)
    write("sharing_helper", 0.1, "pass  # only a comment")
    shared("mine.py:Mine")
    assert len(outcomes("results")) == 2
    write("sharing_helper", 0.25, "pass  # the helper alone has changed")
    assert not shared("mine.py:Mine")
    assert len(outcomes("results")) == 3


def test_a_loss_that_counts_its_own_steps_is_never_shared(shared):
    Path("counting_helper.py").write_text("SMOOTHING = 0")
    Path("mine.py").write_text(
        OUTSIDE.format(helper="counting_helper", extra="self.seen = getattr(self, 'seen', 0) + 1")
    )
    assert not shared("mine.py:Mine")
    assert not shared("mine.py:Mine", epc=2)


@pytest.fixture
def cell(monkeypatch):
    """Runs code as IPython does: in one namespace, with each cell's text kept for `inspect`."""
    namespace, numbers = {"__name__": "__main__"}, itertools.count()

    def run(source):
        name = f"<cell {next(numbers)}>"
        monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(keepends=True), name))
        exec(compile(source, name, "exec"), namespace)
        return namespace.get("Mine")

    return run


NOTEBOOK = OUTSIDE.format(helper="x", extra="SMOOTHING = [halved(v) for v in VALUES][0]").replace(
    "from x import SMOOTHING", "VALUES = [0.2]\ndef halved(value): return value / 2"
)


def test_a_class_from_a_notebook_is_run_again_when_it_or_what_it_names_changes(shared, cell):
    edits = [NOTEBOOK, NOTEBOOK + "# again", "VALUES[0] = 0.4", "def halved(value): return value / 3", "unrelated = 1"]
    counts = []
    for edit in edits:
        shared(cell(edit))
        counts.append(len(outcomes("results")))
    assert counts == [1, 1, 2, 3, 3]
    assert cilbench.load(cilbench.results().folder[0]).class_names


def test_annotations_in_a_notebook_are_not_code(cell):
    source = "class Mine:\n    size: %s = 1\n    def twice(self): return 2 * self.size"
    assert len({ClassInMemory(cell(source % kind)).digest for kind in ("int", "float")}) == 1


def test_a_class_without_source_is_never_taken_for_finished(shared, capsys):
    for _ in range(2):
        exec(NOTEBOOK, namespace := {"__name__": "__main__"})
        assert not shared(namespace["Mine"])
    assert len(outcomes("results")) == 2
    assert "counts as a new version each time" in capsys.readouterr().err


def test_a_class_whose_file_was_edited_after_its_import_is_not_labelled_as_the_new_text(shared):
    Path("script.py").write_text(NOTEBOOK)
    stale = runpy.run_path("script.py")["Mine"]
    Path("script.py").write_text(NOTEBOOK.replace("/ 2", "/ 2.5"))
    shared(stale)
    shared(runpy.run_path("script.py")["Mine"])
    assert len({weights for *_, weights in outcomes("results").values()}) == 2


PLAIN = OUTSIDE.format(helper="x", extra="SMOOTHING = smoothing(self)").replace("from x import SMOOTHING", "%s")


@pytest.mark.parametrize(
    "definition",
    [
        "import functools\ndef times(factor, f):\n    @functools.wraps(f)\n    def scaled(m): return factor * f(m)\n"
        "    return scaled\ndef one(m): return 1\nsmoothing = times(VALUE, one)",
        "import torch\n@torch.no_grad()\ndef smoothing(m): return VALUE",
        "import functools\n@functools.cache\ndef smoothing(m): return VALUE",
        "import typing, cilbench.methods as m\nclass C(m.MethodConfig):\n    T: typing.ClassVar[float] = VALUE\n"
        "def smoothing(m): return C.T",
        "import dataclasses\n@dataclasses.dataclass\nclass O:\n    t: float = VALUE\ndef smoothing(m): return O().t",
        "import typing\nclass O(typing.NamedTuple):\n    t: float = VALUE\ndef smoothing(m): return O().t",
        "class O:\n    tunable = VALUE\ndef smoothing(m): return O.tunable",
    ],
)
def test_a_notebooks_change_is_seen_wherever_it_lies(shared, cell, definition):
    for value in ("0.1", "0.1", "0.3"):
        shared(cell(PLAIN % definition.replace("VALUE", value)))
    assert len(outcomes("results")) == len({final for *_, final in outcomes("results").values()}) == 2


def test_an_attribute_that_is_only_called_tunable_is_code(shared):
    for value in (0.1, 0.3):
        Path("mine.py").write_text(
            PLAIN % f"class O(object):\n    tunable = {value}\ndef smoothing(m): return O.tunable"
        )
        shared("mine.py:Mine")
    assert len(outcomes("results")) == 2


def test_a_helper_that_turns_up_late_is_refused(shared, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("lib").mkdir()
    Path("lib/late_helper.py").write_text("VALUE = 0.1")
    Path("mine.py").write_text(
        PLAIN % "def smoothing(m):\n    import sys; sys.path.insert(0, 'lib'); import late_helper"
    )
    with pytest.raises(cilbench.Failure, match="import it at the top"):
        shared("mine.py:Mine")


def test_state_inside_a_plain_object_is_never_shared(shared):
    extra = "self.meter.seen = 1"
    source = OUTSIDE.format(helper="x", extra=extra).replace(
        "from x import SMOOTHING", "SMOOTHING = 0\nclass Meter: pass"
    )
    Path("mine.py").write_text(source + "    def build(self):\n        super().build()\n        self.meter = Meter()")
    assert not shared("mine.py:Mine")
    assert not shared("mine.py:Mine", epc=2)
