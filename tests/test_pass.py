import pytest
import torch
from support import ON_CPU, close, protocol_of, tensor
from torch import nn

from cilbench.engine.growth import build, grow
from cilbench.methods import Batch
from cilbench.methods.parts.backbones import Backbone
from cilbench.methods.pass_ import Pass, PassConfig, with_rotations


class OnFeatures(Pass):
    def new_backbone(self):
        return Backbone(nn.Identity(), 2)


def started(schedule, classes):
    protocol = protocol_of(schedule, classes=classes)
    method = build(OnFeatures, PassConfig(), protocol, ON_CPU)
    grow(method, protocol.tasks[0], ON_CPU)
    return method, lambda: grow(method, protocol.tasks[1], ON_CPU)


def test_worked_rotations():
    images, labels = with_rotations(Batch(tensor([[1, 2], [3, 4]]).expand(2, 1, 2, 2), torch.tensor([0, 2])))
    assert images[:4, 0].tolist() == [[[1, 2], [3, 4]], [[2, 4], [1, 3]], [[4, 3], [2, 1]], [[3, 1], [4, 2]]]
    assert labels.tolist() == [0, 1, 2, 3, 8, 9, 10, 11]


def test_worked_prototypes_and_radius():
    method, next_task = started("custom_b2_inc1", 3)
    method.fit(tensor([[0, 0], [1, 1], [2, 0], [3, 5], [4, 6]]), torch.tensor([0, 1, 0, 1, 0]))
    next_task()
    method.fit(tensor([[0, 0], [10, 10]]), torch.tensor([2, 2]))
    close(method.prototypes, [[2, 2], [2, 3], [5, 5]])
    close(method.radius, 2.549510)


def test_a_radius_needs_two_images():
    method, _ = started("custom_b2_inc1", 3)
    with pytest.raises(ValueError, match="two images"):
        method.fit(torch.eye(2), torch.tensor([0, 1]))


def test_worked_loss_and_prediction():
    method, next_task = started("custom_b0_inc1", 2)
    next_task()
    method.prototypes[0] = 1
    method.head.weight.data = tensor([[0.1, 0.1], [0.2, 0]])
    method.rotation_head.weight.data = tensor([[0, 0], [0, 0], [0, 0], [0, 0.2], [0.1, 0], [0, 0.1]])
    method.head.bias.data, method.rotation_head.bias.data = torch.zeros(2), torch.zeros(6)
    features = tensor([[1, 0], [0, 1], [2, 0], [0, 2]])
    vars(method).update(backbone=lambda _: features, teacher=lambda _: features / 2)
    terms = method.loss(Batch(torch.zeros(1, 3, 2, 2), torch.tensor([1])))
    close(torch.stack([terms["ce"], terms["kd"] / 10, terms["proto"] / 10]), [1.594887, 1.581139, 1.421122])
    close(sum(terms.values()), 31.617495)
    method.rotation_head.bias.data += 9
    assert method.classify(tensor([[10, 0]])).tolist() == [[1, 2]]
