"""What every registered method must do."""

import copy
import re
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CPU,
    METHODS,
    VIT_METHODS,
    grown,
    lean,
    protocol_of,
    same_weights,
    small_backbone,
    weights,
    write_npz,
)

import cilbench
from cilbench.engine import loop as loop_module
from cilbench.engine.modes import training
from cilbench.methods import Train
from cilbench.methods.core.registry import built_in
from cilbench.planning.options import Experiment
from cilbench.planning.plans import make_plans
from cilbench.records.record import read_record
from cilbench.testing import check

pytestmark = pytest.mark.parametrize("method", METHODS)

QUICK = {"epochs_scale": 0.01, "device": "cpu"}


def run(method, data, protocol="custom_b3_inc2", **options):
    usual = QUICK | {"set": lean(method), "backbone": small_backbone(method)}
    return cilbench.run(method, protocol, data=data, **usual | options).folder[0]


def at_batch_size(method, size):
    names = built_in(method).defaults(protocol_of("custom_b3_inc2")).settings()
    return {f"{method}.{name}": size for name in names if name.endswith("batch_size")}


@pytest.mark.parametrize(
    ("protocol", "sizes", "side", "options"),
    [
        pytest.param("custom_b3_inc2", [5] * 6, 8, {"epc": 2}, id="tasks of 3, 2 and 1"),
        pytest.param("custom_b0_inc1", [1, 4, 3], 8, {"order_seed": 0}, id="one class per task"),
        pytest.param("custom_b3_inc2", [9, 1, 9, 2, 1, 9], 8, {"memory_total": 18}, id="small classes"),
        pytest.param(
            "custom_b3_inc2",
            [3] * 6,
            8,
            {"batch": 4, "backbone": "resnet10", "epochs_scale": 0.001},
            id="last batch of one",
        ),
        pytest.param("custom_b2_inc1", [3] * 3, 32, {"augment": "strong"}, id="32 px"),
        pytest.param("custom_b2_inc1", [3] * 3, 64, {"augment": "strong"}, id="64 px"),
    ],
)
def test_runs_and_holds_what_was_predicted(method, protocol, sizes, side, options):
    options = QUICK | {"data": write_npz(Path("data.npz"), sizes, side), "set": lean(method)} | options
    if method in VIT_METHODS or "backbone" not in options:
        options["backbone"] = small_backbone(method)
    if "batch" in options:
        options["set"] |= at_batch_size(method, options.pop("batch"))
    (plan,) = make_plans(Experiment.of(methods=method, protocol=protocol, **options))
    folder = run(method, protocol=protocol, **options)
    record = read_record(folder)
    assert [task.footprint for task in record.tasks] == [task.footprint for task in plan.tasks]
    assert [[(stage.name, stage.images) for stage in task.stages] for task in record.tasks] == [
        [(stage.name, stage.images) for stage in task.stages] for task in plan.tasks
    ]
    with np.load(folder / "predictions.npz") as stored:
        predicted = stored[f"{record.setup.method.headline}_{len(record.tasks) - 1}"]
        assert record.summary.last == pytest.approx(100 * (predicted == stored["labels"]).mean())


def test_the_seed_alone_decides(method, tiny):
    first = weights(run(method, tiny, seeds=1, order_seed=0, out="a"))
    torch.manual_seed(123)
    assert same_weights(first, weights(run(method, tiny, seeds=1, order_seed=0, out="b")))
    assert not same_weights(first, weights(run(method, tiny, seeds=2, order_seed=0, out="a")))


def test_keeps_the_contract(method):
    check(built_in(method), {name.partition(".")[2]: value for name, value in lean(method).items()})


MOVES = {
    # stage: what it trains, and whose BatchNorm statistics move, in the third task
    ("create", "balance"): ({"head"}, {"backbone"}),
    ("beef", "expand"): ({"branches.2", "local_head"}, {"branches.2"}),
    ("beef", "fuse"): ({"fusion"}, {"branches.1", "branches.2"}),
    ("foster", "learn"): ({"boosted.branches.1", "boosted.head", "boosted.extra_head"}, {"boosted.branches.1"}),
    ("memo", "learn"): ({"fork.2", "head", "aux_head"}, {"fork.2"}),
    ("pass", "learn"): ({"backbone", "head", "rotation_head"}, {"backbone"}),
    ("ssre", "learn"): ({"backbone", "head"}, set()),
    ("tagfex", "learn"): (
        {"branches.2", "head", "aux_head", "general", "projector", "predictor", "merge", "merge_head"},
        {"branches.2", "general"},
    ),
    ("l2p", "learn"): ({"prompts", "keys", "head.2"}, set()),
    ("dualprompt", "learn"): ({"shared", "prefixes.2", "keys.2", "head.2"}, set()),
    ("coda-prompt", "learn"): ({"keys.2", "masks.2", "prefixes.2", "head.2"}, set()),
    ("ease", "learn"): ({"adapters.2", "head"}, set()),
    ("slca", "learn"): ({"backbone", "unaligned.2"}, set()),
    ("slca", "align"): ({"head.0", "head.1", "head.2"}, set()),
    ("inflora", "learn"): ({"lora", "head.2"}, set()),
    **{(name, "learn"): ({"branches.2", "head", "aux_head"}, {"branches.2"}) for name in ("der", "dsgd", "pshd")},
}


def test_stages_move_what_the_paper_says_and_nothing_else(method, tiny, monkeypatch):
    seen = {}

    def part(name):
        name = name.replace("backbone.layers.4.", "fork.") if method == "memo" else name
        by_task = r"branches|fork|head|keys|masks|prefixes|adapters|unaligned"
        return re.match(rf"(boosted\.)?(({by_task})\.\d|\w+)", name)[0]

    @contextmanager
    def watched(network, stage):
        before = copy.deepcopy(network.state_dict())
        with training(network, stage) as trained:
            yield trained
        moved = {name for name, value in network.state_dict().items() if not torch.equal(value, before[name])}
        parameters = moved & dict(network.named_parameters()).keys()
        if network.task.index == 2:
            seen[stage.name] = set(map(part, parameters)), set(map(part, moved - parameters))

    monkeypatch.setattr(loop_module, "training", watched)
    # A task of one class would teach a head of its own nothing.
    protocol = "custom_b0_inc2" if method in VIT_METHODS else "custom_b3_inc2"
    run(method, tiny, protocol)
    planned = grown(method, protocol_of(protocol, backbone="resnet8"), 3, device=CPU)
    names = [stage.name for stage in planned.stages(planned.task) if isinstance(stage, Train)]
    assert seen == {name: MOVES.get((method, name), ({"backbone", "head"}, {"backbone"})) for name in names}
