"""What a stage can ask for beside a batch of images, and the contract that users run on their own methods."""

import random
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import QUICK, ROOT, write_npz

import cilbench
from cilbench.engine.exemplars import Exemplars
from cilbench.engine.loop import TaskLoop
from cilbench.methods import Pool, Recipe, Replays, Scratch, Train, Visit
from cilbench.methods.replay import Replay
from cilbench.protocols.memory import ExemplarRule
from cilbench.records.journal import read_journal
from cilbench.testing import BrokenContract, check

EXAMPLES = ROOT / "docs/examples"
RECIPE = Recipe(epochs=3, lr=0.01, batch_size=5)


def run(method, data, **options):
    return cilbench.run(method, "custom_b0_inc2", data=data, backbone="resnet8", device="cpu", epc=3, **options)


def looks(method, data, monkeypatch):
    """The run's loop, for a method that notes in a list what it is given."""
    loops, run_loop = [], TaskLoop.run
    monkeypatch.setattr(TaskLoop, "run", lambda loop, watcher: (loops.append(loop), run_loop(loop, watcher)))
    run(method, data)
    return loops[0]


def test_kept_values_follow_their_images_and_go_with_them(tiny, monkeypatch):
    seen = []

    class Counting(Replay):
        kept_per_image = 2

        def stages(self, task):
            return [Train("learn", self.loss, RECIPE, Pool.NEW, replay=Replays(Pool.EXEMPLARS, 4, 2), two_views=True)]

        def loss(self, batch):
            seen.append((self.task, batch.map(torch.clone)))
            batch.kept[:, 0] += 1
            batch.kept[:, 1] = batch.labels
            for old in batch.replayed:
                old.kept.zero_()
            return self.base_loss(batch)

    loop = looks(Counting, tiny, monkeypatch)
    assert len(seen) == 3 * 3 * 3  # 16 images a task, in batches of 5, 5 and 6
    for task, batch in seen:
        assert (batch.kept[:, 0] == batch.epoch).all() and (batch.labels >= task.old_classes).all()
        assert not torch.equal(batch.images, batch.second_view)
        assert len(batch.replayed) == (0 if task.is_first else 2)
        for old in batch.replayed:
            assert old.kept.tolist() == [[3, label] for label in old.labels.tolist()]
            assert len(old.labels) == 4 and old.labels.max() < task.old_classes
            assert max(Counter(old.labels.tolist()).values()) <= 3  # without replacement
    assert len({tuple(old.labels.tolist()) for _, batch in seen for old in batch.replayed}) > 20
    assert sorted(loop.kept.rows) == sorted(np.concatenate(loop.exemplars.rows)) and len(loop.kept.values) == 18


def test_a_second_view_shows_the_same_images(monkeypatch):
    pairs = []

    class Viewing(Replay):
        def stages(self, task):
            return [Train("learn", self.loss, RECIPE, two_views=True)]

        def loss(self, batch):
            pairs.append([view.flatten(2).median(2).values for view in (batch.images, batch.second_view)])
            return self.base_loss(batch)

    looks(Viewing, write_npz(Path("large.npz"), [8] * 4, 32), monkeypatch)
    first, second = (torch.cat(views) for views in zip(*pairs, strict=True))
    assert (first - second).norm() < 0.6 * (first - second.roll(1, 0)).norm()


@pytest.mark.parametrize("gradients", [True, False])
def test_a_visit_sees_each_image_once_and_changes_nothing(gradients, tiny):
    seen = []

    class Visiting(Replay):
        def stages(self, task):
            return [*super().stages(task), Visit("look", self.look, 5, Pool.NEW_AND_EXEMPLARS, gradients)]

        def look(self, batch):
            assert (self.backbone.training, torch.is_grad_enabled()) == (gradients, gradients)
            assert self.head.weight.grad is None
            seen.extend((self.task.index, label) for label in batch.labels.tolist())
            loss = self.base_loss(batch)["ce"]
            if gradients:
                loss.backward()

    plain, visiting = (cilbench.load(run(kind, tiny, epochs_scale=0.01).folder[0], True) for kind in (Replay, Visiting))
    torch.testing.assert_close(visiting.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert Counter(seen) == {(task, c): 8 if c >= 2 * task else 3 for task in range(3) for c in range(2 * task + 2)}


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.integers(2, 35), st.integers(0, 9))
def test_held_out_images_are_never_trained_on(sizes, epc, seed):
    classes = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    memory = Exemplars(ExemplarRule(count=epc, per="class"), None)
    memory.rows = [rows[:epc] for rows in classes[:-1]]
    held_out, rest, everything = (
        memory.pool(pool, classes[-1:], np.random.default_rng(seed))
        for pool in (Pool.HELD_OUT, Pool.NOT_HELD_OUT, Pool.NEW_AND_EXEMPLARS)
    )
    assert sorted([*held_out, *rest]) == sorted(everything)
    tenth = max(1, min(epc, max(sizes[:-1])) // 10)
    for rows in (*memory.rows, classes[-1]):
        assert np.isin(rows, held_out).sum() == min(tenth, len(rows) - 1)


def test_the_stages_of_a_task_share_one_split(tiny, monkeypatch):
    pools, pool = [], Exemplars.pool
    monkeypatch.setattr(Exemplars, "pool", lambda *given: pools.append(pool(*given)) or pools[-1])
    run("bic", tiny, epochs_scale=0.01)
    assert [len(rows) for rows in pools] == [16, 18, 4, 22, 6]
    assert not np.intersect1d(*pools[1:3]).size and not np.intersect1d(*pools[3:]).size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--methods bic --epc 1", "needs 2 exemplars per class"),
        ("--methods podnet --backbone net.py:make", "give it a method `with_maps(images)`"),
        ("--methods ssre --backbone net.py:make", "cilbench's own ResNets"),
        ("--methods net.py:Empty", "no images for stage 'old' of task 1"),
        ("--methods net.py:Unpaid", "needs a method that keeps exemplars"),
        ("--methods net.py:Growing", "set it once, in `build`"),
    ],
)
def test_what_cannot_work_is_refused_before_training(options, message, cli, tiny):
    Path("net.py").write_text(
        "from torch import nn\n"
        "from cilbench.methods import Pool, Replays, Train\n"
        "from cilbench.methods.replay import Replay\n"
        "def make(): return nn.Sequential(nn.Flatten(), nn.Linear(192, 8))\n"
        "class Empty(Replay):\n"
        "    def stages(self, task): return [Train('old', self.loss, self.config.base, Pool.EXEMPLARS)]\n"
        "class Unpaid(Replay):\n"
        "    keeps = 'no images'\n"
        "    def stages(self, task):\n"
        "        return [Train('all', self.loss, self.config.base, replay=Replays(Pool.EXEMPLARS, 4))]\n"
        "class Growing(Replay):\n"
        "    def grow(self, task): super().grow(task); self.kept_per_image = task.classes\n"
    )
    result = cli(f"run --protocol custom_b0_inc2 {QUICK} {options} --data", tiny)
    assert (result.status, message in result.err) == (2, True), result.err


def test_a_budget_pays_for_kept_values(cli):
    command = "memory --methods derpp,replay --protocol cifar100_b0_inc10 --budget-mb 6 --count extra --format json"
    assert [row["exemplars_allowed"] for row in cli(command).rows] == [6 * 2**20 // 3472, 2048]


def test_a_logged_term_is_not_trained_on_and_may_be_undefined(tiny):
    class Logging(Replay):
        def loss(self, batch):
            terms = super().loss(batch)
            return terms | {"log/double": 2 * terms["ce"], "log/none": terms["ce"] / 0, "log/any": terms["ce"] > 0}

    plain, logging = (read_journal(Path(run(kind, tiny, epochs_scale=0.02).folder[0])) for kind in (Replay, Logging))
    loss = plain[-2]["metrics"]["loss/learn/ce"]
    assert logging[-2]["metrics"] == {"loss/learn/ce": loss, "log/learn/double": 2 * loss, "log/learn/any": 1}


@pytest.mark.parametrize("name", ["Anchor", "Rebalance"])
def test_the_guides_examples_keep_the_contract(name):
    path = EXAMPLES / f"{name.lower()}.py"
    assert path.read_text() in (ROOT / "docs/extending.md").read_text()
    check(runpy.run_path(str(path))[name])


def test_the_replay_example_learns_and_is_charged():
    (row,) = cilbench.run(f"{EXAMPLES}/anchor.py:Anchor", "digits_b4_inc2", device="cpu").itertuples()
    assert row.last > 85
    assert row.extra_mb * 2**20 == pytest.approx(200 * (192 + 4 * 64))


class PrivateBuffer(Replay):
    def build(self):
        super().build()
        self.memory = []

    def base_loss(self, batch):
        if not batch.images.is_meta:
            self.memory = [batch.images]
        return super().base_loss(batch)


class NeedsTwoClasses(Replay):
    def loss(self, batch):
        return {"ce": self(batch.images)[:, self.task.old_classes :].topk(2).values.mean()}


class GrowsLate(Replay):
    def finish(self, task):
        self.register_buffer("late", torch.zeros(task.classes))


class Transductive(Replay):
    def classify(self, features):
        return self.head(features - features.mean(0) / 2)


class OwnRandomness(Replay):
    def loss(self, batch):
        return {"ce": random.random() * self.base_loss(batch)["ce"]}


class CountsInAClosure(Replay):
    def stages(self, task):
        steps = iter(range(1, 1000))
        return [Train("learn", lambda batch: {"ce": self.base_loss(batch)["ce"] / next(steps)}, self.config.learn)]


class Hoards(Replay):
    def build(self):
        super().build()
        self.hoard = Scratch(torch.zeros(2, 3, 8, 8))

    def base_loss(self, batch):
        self.hoard.values.copy_(batch.images[:2])
        return super().base_loss(batch)

    def loss(self, batch):
        return {"ce": F.cross_entropy(self(torch.cat([batch.images, self.hoard.values]))[:-2], batch.labels)}


@pytest.mark.parametrize(
    ("method", "problem"),
    [
        (PrivateBuffer, "memory is neither saved nor charged"),
        (NeedsTwoClasses, "fails on tasks of 3, 2 and 1"),
        (GrowsLate, "only `grow` may change shapes"),
        (Transductive, "depend on the other images"),
        (OwnRandomness, "two runs with one seed differ"),
        (CountsInAClosure, "a resumed run differs"),
        (Hoards, "outlives its task"),
    ],
)
def test_the_contract_catches(method, problem):
    with pytest.raises(BrokenContract, match=problem):
        check(method)


def test_the_contract_catches_an_engine_that_leaks(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TaskLoop, "_pool", lambda loop, *_: loop.train.rows_of(0, loop.method.task.classes))
        with pytest.raises(BrokenContract, match="reads old images"):
            check(Replay)
    end_task = TaskLoop.end_task

    def peeking(loop):
        loop.method.head.bias.data[0] += loop.test.labels[0]
        end_task(loop)

    monkeypatch.setattr(TaskLoop, "end_task", peeking)
    with pytest.raises(BrokenContract, match="test labels"):
        check(Replay)
