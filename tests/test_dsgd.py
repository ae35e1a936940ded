import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import close, grown, protocol_of, tensor

from cilbench.methods.dsgd import transitions, walks

TEACHER = tensor([[2, 0], [1, 1], [0, 2], [5, 5]])
STUDENT = tensor([[2, 0, 0], [2, 0, 1], [0, 2, 1], [0, 0, 3]])
REPLAYED = torch.tensor([True, True, True, False])


def loss(student, teacher, replayed, **settings):
    method = grown("dsgd", protocol_of("custom_b0_inc2", backbone="resnet8"), 0, settings, torch.device("meta"))
    return method.distil(student, teacher, replayed)["dsgd"]


def test_worked_transitions():
    close(transitions(TEACHER, REPLAYED, 1)[0], [0.473041, 0.299374, 0.174022, 0])
    close(transitions(STUDENT, REPLAYED, 1)[2], [0.162227, 0.191274, 0.550295, 0])


@pytest.mark.parametrize(
    ("steps", "gamma", "restart", "expected"),
    [(1, 1, 0, 0.040316), (2, 1, 0, 0.093025), (3, 1, 0, 0.140069), (2, 3, 0, 0.718838), (2, 1, 0.2, 0.051485)],
)
def test_worked_losses(steps, gamma, restart, expected):
    close(loss(STUDENT, TEACHER, REPLAYED, steps=steps, gamma=gamma, restart=restart), expected)


def test_worked_gradient():
    student = STUDENT.clone().requires_grad_()
    loss(student, TEACHER, REPLAYED, steps=2).backward()
    expected = [[0, -0.013778, 0.032350], [0.038172, -0.112384, -0.076345], [-0.126161, 0.022477, -0.044954], [0, 0, 0]]
    close(student.grad, expected)


@given(st.integers(0, 999))
def test_invariances(seed):
    torch.manual_seed(seed)
    student, teacher, replayed, order = torch.randn(9, 5), torch.randn(9, 3), torch.rand(9) < 0.6, torch.randperm(9)
    value = loss(student, teacher, replayed).item()
    close(walks(transitions(student, replayed, 1), 3, 0).sum(0), 3.0 * replayed)
    close(loss(F.pad(teacher, (0, 2)), teacher, replayed), 0)
    close(loss(student * (0.1 + torch.rand(9, 1)), teacher, replayed), value)
    close(loss(student[order], teacher[order], replayed[order]), value)
    close(loss(student + 9 * ~replayed[:, None], teacher, replayed), value)


def test_no_replayed_rows():
    student = STUDENT.clone().requires_grad_()
    value = loss(student, TEACHER, torch.zeros(4, dtype=torch.bool))
    value.backward()
    assert value == 0
    assert (student.grad == 0).all()
