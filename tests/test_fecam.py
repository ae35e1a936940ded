import pytest
import torch
from support import ON_CPU, close, protocol_of, tensor
from torch import nn

from cilbench.engine.growth import build, grow
from cilbench.methods.fecam import Fecam, FecamConfig
from cilbench.methods.parts.backbones import Backbone
from cilbench.methods.parts.mahalanobis import shrink, squared_distances, whitener

A = tensor([[1, 4, 0], [4, 9, 1], [9, 1, 4], [4, 4, 9]])
B = tensor([[9, 0, 1], [4, 1, 1], [16, 1, 4]])
QUERIES = tensor([[4, 4, 1], [9, 1, 1], [9, 1, 4], [1, 0, 0]])


class OnFeatures(Fecam):
    def new_backbone(self):
        return Backbone(nn.Identity(), 3)


def fitted(first=A, second=B, **settings):
    protocol = protocol_of("custom_b0_inc1", classes=2)
    method = build(OnFeatures, FecamConfig(**settings), protocol, ON_CPU)
    for task, features in zip(protocol.tasks, (first, second), strict=True):
        grow(method, task, ON_CPU)
        method.fit(features, torch.full((len(features),), task.index))
    return method


def correlation(factor):
    return torch.linalg.inv(factor @ factor.T)


def test_worked_statistics():
    method = fitted()
    close(method.means, [[4.5, 4.5, 3.5], [9.666667, 0.666667, 2]])
    pairs = ([0, 0, 1], [1, 2, 2])
    close(correlation(method.whiteners[0])[pairs], [-0.090909, 0.161165, -0.080582])
    close(correlation(method.whiteners[1])[pairs], [0.384900, 0.601407, 0.527778])


def test_worked_distances():
    close(-fitted()(QUERIES), [[0.051745, 0.389278], [0.256267, 0.038460], [0.142765, 0.059342], [0.891073, 0.366340]])
    once = [[0.060153, 0.349202], [0.287061, 0.059725], [0.138329, 0.090109], [1.002946, 0.495114]]
    close(-fitted(shrink_passes=1)(QUERIES), once)


@pytest.mark.parametrize(
    ("gammas", "expected"),
    [((1, 0), [[0.563889, 1.982337], [1.558581, 0.279730]]), ((10, 10), [[0.408583, 4.047099], [2.200822, 0.323577]])],
)
def test_the_form_for_pretrained_features(gammas, expected):
    classes = tensor([[1, 2, 2], [2, -1, 2], [0, 3, 4]]), tensor([[-2, 1, 2], [-4, 0, 3], [-2, 2, -1]])
    method = fitted(*classes, gamma1=gammas[0], gamma2=gammas[1], beta=1, shrink_passes=1, normalise_first=True)
    close(-method(tensor([[2, 2, 1], [-3, 0, 4]])), expected)


def test_a_dead_feature():
    once = shrink(tensor([[4, 1, 0], [1, 2, 0], [0, 0, 0]]), 1, 1)
    close(once, [[6, 2, 1], [2, 4, 1], [1, 1, 2]])
    close(shrink(once, 1, 1), [[10, 10 / 3, 7 / 3], [10 / 3, 8, 7 / 3], [7 / 3, 7 / 3, 6]])


def test_an_indefinite_matrix_is_redone():
    expected = tensor([[5, 3, 1, 1], [3, 5, 1, 1], [1, 1, 3, 1], [1, 1, 1, 3]])
    deviations = expected.diagonal().sqrt()
    close(correlation(whitener(tensor([[0, 0, 0, 0], [2, 2, 0, 0]]), 1, 1, 2)), expected / deviations.outer(deviations))


def test_inputs_that_give_nan_in_the_released_code():
    close(shrink(tensor([1, 2, 3]).diag(), 1, 1), tensor([3, 4, 5]).diag())
    close(fitted(second=B[:1]).whiteners[1], torch.eye(3))
    with pytest.raises(ValueError, match="negative"):
        fitted()(tensor([[-1, 4, 1]]))


@pytest.mark.parametrize("dim", [5, 300])
def test_blocked_distances_equal_the_definition(dim):
    torch.manual_seed(0)
    points, centres = torch.rand(900, dim).double(), torch.rand(9, dim).double()
    factors = torch.stack([whitener(torch.rand(20, dim), 1, 1, 2) for _ in centres])
    gaps = points - centres[:, None]
    # One matrix at a time: MKL's batched solver fails once the thread count has been set.
    solved = torch.stack(
        [torch.linalg.solve(correlation(own), gap.T).T for own, gap in zip(factors, gaps, strict=True)]
    )
    expected = (solved * gaps).sum(2).T
    torch.testing.assert_close(squared_distances(points, centres, factors), expected)
