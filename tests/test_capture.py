"""`--compile graphs`, with a tape of operations in the place of a CUDA graph."""

import copy
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from dispatch import Tape
from support import CPU, METHODS, coloured, grown, protocol_of

from cilbench.data.feed import Feed
from cilbench.data.store import Images
from cilbench.engine import capture
from cilbench.engine.batches import Reading
from cilbench.engine.conditions import Conditions
from cilbench.engine.kept import KeptValues
from cilbench.engine.modes import training
from cilbench.engine.training import Trainer
from cilbench.methods import Drawn, Pool, Train
from cilbench.protocols.errors import Failure

PROTOCOL = protocol_of("custom_b0_inc2", backbone="resnet8")
STEPS = 15


def feed_on(device):
    pixels, labels = coloured([5] * 6, 8, 0)
    return Feed(Images(pixels.flatten(), np.full((30, 2), 8), labels), range(6), PROTOCOL, device)


class Steps:
    """Five epochs of batches of 4, 4 and 2 on a copy of a method. The rate halves twice, so float32 holds it."""

    def __init__(self, method, index, compile, monkeypatch, device=CPU, batch_size=4, **changes):
        self.method, self.replays, feed = copy.deepcopy(method).to(device), [], feed_on(device)
        stage, task = self.method.stages(method.task)[index], method.task
        recipe = stage.recipe.but(epochs=5, batch_size=batch_size, lr=2**-9, milestones=(2, 4), decay=0.5)
        self.stage = replace(stage, recipe=recipe, rate_factors=dict.fromkeys(stage.rate_factors, 2**-3), **changes)
        if isinstance(stage.data, Drawn):
            first_ten = Drawn(lambda: tuple(part[:: stage.data.count // 10][:10] for part in stage.data.draw()), 10)
            self.stage = replace(self.stage, data=first_ten)
        only_new = method.keeps == "no images" or stage.data is Pool.NEW
        rows = np.random.default_rng(0).permutation(feed.rows_of(task.old_classes * only_new, task.classes))[:10]
        rows = np.arange(10) if isinstance(stage.data, Drawn) else rows
        self.kept = KeptValues(method.kept_per_image, device)
        self.kept.hold(np.arange(30))
        reading = Reading(feed, rows, np.arange(3) if stage.replay else None, self.kept)
        with training(self.method, self.stage):
            self.trainer = Trainer(self.method, self.stage, reading, [0], Conditions(0, device, compile=compile))
        self.monkeypatch = monkeypatch

    def learnt(self):
        states = [value for state in self.trainer.optimizer.state.values() for value in state.values()]
        return [*self.method.state_dict().values(), *states, self.kept.values, *self.trainer.sums.values()]

    def take(self, count):
        if self.trainer.device == CPU:
            self.monkeypatch.setattr(capture, "recorder_for", lambda device: Tape(device, self.learnt, self.replays))
        with training(self.method, self.stage):
            return list(islice(self.trainer.steps(), count))

    def continuing(self, other):
        self.method.load_state_dict(other.method.state_dict())
        self.kept.load_state_dict(copy.deepcopy(other.kept.state_dict()))
        self.trainer.load_state_dict(copy.deepcopy(other.trainer.state_dict()))
        return self


def train_stages(name):
    for tasks in (1, 3):
        method = grown(name, PROTOCOL, tasks)
        yield from ((method, n) for n, stage in enumerate(method.stages(method.task)) if isinstance(stage, Train))


@pytest.mark.parametrize("name", METHODS)
def test_replayed_steps_equal_eager_ones_across_new_rates_and_a_resume(name, monkeypatch):
    for method, index in train_stages(name):
        eager, stopped, resumed = (Steps(method, index, mode, monkeypatch) for mode in ("off", "graphs", "graphs"))
        assert stopped.take(7) + resumed.continuing(stopped).take(STEPS) == eager.take(STEPS)
        torch.testing.assert_close(resumed.learnt(), eager.learnt(), atol=0, rtol=0)
        # All but those up to the first short batch, and the one whose memory is measured.
        assert (len(stopped.replays), len(resumed.replays)) == (3, 6)


@pytest.mark.parametrize("modes", [("off", "graphs"), ("graphs", "off")])
def test_a_run_continues_under_another_mode(modes, monkeypatch):
    method = grown("pass", PROTOCOL, 2)
    eager, stopped, resumed = (Steps(method, 0, mode, monkeypatch) for mode in ("off", *modes))
    assert stopped.take(7) + resumed.continuing(stopped).take(STEPS) == eager.take(STEPS)


def test_nothing_is_recorded_before_the_step_whose_memory_is_measured(monkeypatch):
    """That step's activations would otherwise lie beside the recording's own."""
    steps = Steps(grown("replay", PROTOCOL, 1), 0, "graphs", monkeypatch, batch_size=2)
    steps.take(8)
    assert (steps.trainer.measured_step, len(steps.replays)) == (5, 2)


def test_the_tape_keeps_a_python_number_as_a_graph_would(monkeypatch):
    monkeypatch.setattr(Trainer, "_set_rate", lambda self, rate: self.optimizer.param_groups[0].update(lr=rate))
    eager, replayed = (
        Steps(grown("replay", PROTOCOL, 1), 0, mode, monkeypatch).take(STEPS) for mode in ("off", "graphs")
    )
    assert eager[:6] == replayed[:6]
    assert eager[-1] != replayed[-1]


def test_a_loss_that_assigns_to_a_buffer_is_refused(monkeypatch):
    def counting(batch):
        steps.method.seen = steps.method.seen + 1
        return steps.method.base_loss(batch)

    steps = Steps(grown("replay", PROTOCOL, 1), 0, "graphs", monkeypatch, loss=counting)
    steps.method.register_buffer("seen", torch.zeros(()))
    with pytest.raises(Failure, match="assigns to 'seen'"):
        steps.take(STEPS)


def test_two_losses_may_not_name_the_same_term(monkeypatch):
    further = [lambda batch: steps.method.base_loss(batch)]
    steps = Steps(grown("replay", PROTOCOL, 1), 0, "off", monkeypatch, further_losses=further)
    with pytest.raises(ValueError, match="a term named 'ce'"):
        steps.take(1)


@pytest.mark.parametrize("name", METHODS)
def test_graphs_train_as_eager_steps_do_on_the_device(name, device, monkeypatch):
    for method, index in train_stages(name):
        eager, replayed = (Steps(method, index, mode, monkeypatch, torch.device(device)) for mode in ("off", "graphs"))
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            expected, losses = (list(filter(None, steps.take(STEPS))) for steps in (eager, replayed))
        assert losses == [pytest.approx(epoch, rel=0.02, abs=0.01) for epoch in expected]
