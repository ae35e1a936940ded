"""Work is never done twice, and never reused where it would differ."""

from pathlib import Path

import numpy as np
import pytest
from support import arrays, outcomes

import cilbench
from cilbench.reporting.records import read_record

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


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ("create", "create", {"epc": 2}),
        ("create", "create", {"protocol": "custom_b4_inc1", "set": {"create.learn.lr": 0.5, "create.kd_weight": 2}}),
        ("der", "dsgd", {}),
        ("der", "pshd", {}),
        ("finetune", "icarl", {}),
        ("beef", "beef", {"set": {"beef.fuse.lr": 0.5}}),
        ("fecam", "fecam", {"set": {"fecam.gamma1": 2}}),
    ],
)
def test_an_equal_first_task_is_shared_with_equal_results(shared, first, second, options):
    assert not shared(first)
    assert shared(second, **options)
    assert not shared(second, **options, out="alone")
    assert outcomes("alone").items() <= outcomes("results").items()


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


def test_a_class_from_a_notebook_is_run_again_when_it_or_its_constants_change(shared):
    source = OUTSIDE.format(helper="x", extra="pass").replace("from x import SMOOTHING", "SMOOTHING = %s")
    for smoothing in (0.1, 0.1, 0.2):
        exec(source % smoothing, cell := {"__name__": "notebook"})
        shared(cell["Mine"])
    assert len(outcomes("results")) == 2
