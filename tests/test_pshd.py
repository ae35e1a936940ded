import gudhi
import numpy as np
import pytest
import torch
from gudhi.hera import wasserstein_distance
from scipy.spatial.distance import pdist, squareform
from support import close, tensor

from cilbench.methods.parts.persistence import deaths, diagram_distances
from cilbench.methods.pshd import distances, neighbourhoods, persistence_losses

TEACHER = tensor([[3, 0], [2, 0], [1, 0], [0, 3], [0, 1], [1, 1]])
STUDENT = tensor([[3, 0, 0], [1, 0, 1], [1, 0, 0], [0, 3, 1], [0, 1, 2], [0, 0, 3]])
REPLAYED = torch.arange(6) < 5


def matrix(pairs):
    return torch.tensor(squareform(pairs))


def losses(student, replayed):
    return persistence_losses(student, TEACHER, neighbourhoods(1 - distances(TEACHER), replayed, 0.8, 3))


def test_worked_deaths_and_distance():
    teacher, student = matrix([0.1, 0.5, 0.9, 0.2, 0.8, 0.4]), matrix([0.3, 0.15, 0.7, 0.6, 0.35, 0.9]).requires_grad_()
    one_group = torch.zeros(4, dtype=torch.long)
    close(deaths(teacher, one_group).sort().values, [0, 0.1, 0.2, 0.4])
    close(deaths(student, one_group).sort().values, [0, 0.15, 0.3, 0.35])
    gap = diagram_distances(student, teacher, one_group)[0]
    gap.backward()
    close(gap, 0.2)
    assert squareform((student.grad + student.grad.T).numpy()).tolist() == [1, 1, 0, 0, -1, 0]
    close(diagram_distances(matrix([0.1]), matrix([0.5]), one_group[:2])[0], 0.4)


def test_worked_grouping():
    angles = torch.deg2rad(30.0 * torch.arange(6))
    groups = neighbourhoods(torch.cos(angles[:, None] - angles), torch.ones(6, dtype=torch.bool), 0.8, 3)
    assert groups.tolist() == [0, 0, 0, 0, 4, 4]


def test_worked_loss_has_a_gradient_on_labelled_data():
    student = STUDENT.clone().requires_grad_()
    local, group = losses(student, REPLAYED)
    (local + group).backward()
    close(torch.stack([local, group]), [0.133050, 0.062655])
    expected = [
        [-0.038435, 0.022167, 0.016268],
        [-0.055736, 0.021302, 0.034433],
        [-0.045083, 0.031373, 0.013710],
        [0.024777, -0.002051, -0.022726],
        [0.026356, -0.103356, 0.076999],
        [0, 0, 0],
    ]
    close(student.grad, expected)


def test_worked_loss_of_one_group():
    close(torch.stack(persistence_losses(STUDENT, TEACHER, torch.tensor([6, 6, 6, 3, 3, 6]))), [0.242298, 0])


def test_zero_cases():
    close(torch.stack(losses(TEACHER, REPLAYED)), [0, 0])
    student = STUDENT.clone().requires_grad_()
    total = sum(losses(student, torch.zeros(6, dtype=torch.bool)))
    total.backward()
    assert total == 0
    assert (student.grad == 0).all()


@pytest.mark.parametrize("seed", range(40))
def test_agrees_with_gudhi(seed):
    rng = np.random.default_rng(seed)
    count = 300 if seed == 0 else rng.integers(2, 20)
    groups = rng.choice([0, 1, count - 1, count], count)
    decimals = 1 if seed % 4 == 1 else 12  # ties
    clouds = [squareform(pdist(rng.normal(size=(count, 3))).round(decimals) + 0.1) for _ in range(2)]
    ours = deaths(torch.tensor(clouds[0]), torch.tensor(groups)).numpy()
    gaps = diagram_distances(*map(torch.tensor, clouds), torch.tensor(groups))
    assert not ours[groups == count].any()
    for group in set(groups) - {count}:
        diagrams = []
        for cloud in clouds:
            tree = gudhi.RipsComplex(
                distance_matrix=cloud[np.ix_(groups == group, groups == group)]
            ).create_simplex_tree(1)
            tree.compute_persistence(persistence_dim_max=True)
            bars = tree.persistence_intervals_in_dimension(0)
            diagrams.append(bars[np.isfinite(bars[:, 1])])
        np.testing.assert_allclose(np.sort(ours[groups == group])[1:], np.sort(diagrams[0][:, 1]))
        theirs = wasserstein_distance(*diagrams, order=1, internal_p=1, delta=1e-6)
        assert gaps[group].item() == pytest.approx(theirs, rel=1e-5, abs=1e-9)
