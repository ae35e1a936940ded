import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from support import ON_CPU, close, protocol_of, tensor
from torch import nn

from cilbench.engine.growth import build, grow
from cilbench.methods.core.registry import built_in
from cilbench.methods.parts.backbones import Backbone
from cilbench.methods.parts.ridge import held_out_errors


def fitted(name, schedule, tasks, projection=None, **settings):
    """On features given directly, as (features, labels) for each task."""

    class OnFeatures(built_in(name)):
        def new_backbone(self):
            return Backbone(nn.Identity(), len(tasks[0][0][0]))

    protocol = protocol_of(schedule, classes=1 + max(tasks[-1][1]))
    method = build(OnFeatures, OnFeatures.defaults(protocol).overridden(settings, name), protocol, ON_CPU)
    if projection is not None:
        method.projection.copy_(tensor(projection))
    for task, (features, labels) in zip(protocol.tasks, tasks, strict=True):
        grow(method, task, ON_CPU)
        method.fit(tensor(features), torch.tensor(labels))
    return method


def test_simplecil():
    tasks = [([[1, 2, 2], [2, -1, 2], [0, 3, 4]], [0] * 3), ([[-2, 1, 2], [-4, 0, 3], [-2, 2, -1]], [1] * 3)]
    scores = fitted("simplecil", "custom_b0_inc1", tasks)(tensor([[2, 2, 1], [-3, 0, 4]]))
    close(scores, [[0.777332, -0.212000], [0.487599, 0.847998]])


def test_ranpac(monkeypatch):
    monkeypatch.setattr(torch, "randperm", lambda count, device: torch.arange(count))
    features, labels = [[2, 0], [0, 2], [1, 1], [1, 2], [3, 2]], [0, 1, 1, 0, 0]
    method = fitted("ranpac", "custom_b0_inc2", [(features, labels)], [[1, -1, 1], [0, 1, 1]], width=3)
    errors = held_out_errors(method.expand(tensor(features)), F.one_hot(torch.tensor(labels)).double(), [1, 10, 100])
    close(errors, [0.263276, 0.148300, 0.282118])
    close(method.gram, [[15, 1, 24], [1, 5, 7], [24, 7, 46]])
    close(method.ridge, 10)
    close(method.weight.T, [[0.116338, -0.034779], [-0.001226, 0.101270], [0.128866, 0.073675]])


@pytest.mark.parametrize("indefinite", [False, True])
def test_acil(indefinite, monkeypatch):
    monkeypatch.setattr("cilbench.methods.parts.ridge._COLUMNS_AT_ONCE", 1)
    if indefinite:
        monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda _: (None, True))
    tasks = [([[1, 0], [2, 1], [0, 1]], [0, 0, 1]), ([[1, 3]], [2])]
    method = fitted("acil", "custom_b2_inc1", tasks, [[1, 0], [0, 1]], width=2)
    close(method.weight.T, [[0.662608, -0.117069, -0.091314], [-0.208382, 0.142824, 0.311402]])


@pytest.mark.parametrize("width", [5, 60])
def test_held_out_errors_agree_with_scikit_learn(width, monkeypatch):
    monkeypatch.setattr("cilbench.methods.parts.ridge._COLUMNS_AT_ONCE", 2)
    torch.manual_seed(0)
    hidden, targets = torch.rand(30, width).double(), torch.rand(30, 3).double()
    fits = [Ridge(ridge, fit_intercept=False).fit(hidden[:24], targets[:24]) for ridge in (0.1, 10)]
    expected = [((fit.predict(hidden[24:]) - targets[24:].numpy()) ** 2).mean() for fit in fits]
    close(held_out_errors(hidden, targets, [0.1, 10]), expected)
