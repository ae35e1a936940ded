import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from support import close, grown, protocol_of, tensor
from torch import nn

from cilbench.engine.evaluation import nearest_mean
from cilbench.engine.exemplars import Exemplars
from cilbench.engine.herding import herd
from cilbench.engine.modes import set_modes
from cilbench.methods import Batch, LinearHead, Pool
from cilbench.methods.parts.backbones import ZeroPadShortcut, make_backbone
from cilbench.methods.parts.heads import CosineHead
from cilbench.protocols.memory import ExemplarRule

HERDED = tensor([[1, 0], [0, 1], [3, 4], [4, 3], [12, 5]])


@pytest.mark.parametrize(
    ("name", "loss"),
    [("replay", 0.967001), ("finetune", 0.126928), ("lwf", 2.075953), ("icarl", 1.616676), ("wa", 2.266351)],
)
def test_worked_losses(name, loss):
    method = grown(name, protocol_of("custom_b0_inc2", classes=4, backbone="resnet8"), 2)
    method.backbone = method.head = nn.Identity()
    vars(method)["teacher"] = lambda _: tensor([[1, 0], [0, 2]])
    close(sum(method.loss(Batch(tensor([[2, 0, 1, -1], [0, 1, 0, 2]]), torch.tensor([2, 3]))).values()), loss)


def test_nme_cr_adds_a_contrastive_term_on_unit_features():
    method = grown("nme-cr", protocol_of("custom_b0_inc2", backbone="resnet8"), 1)
    method.backbone = method.head = nn.Identity()
    terms = method.base_loss(Batch(tensor([[2, 0], [3, 4], [0, 5]]), torch.tensor([0, 0, 1])))
    # The anchors see cosines (0.6, 0) and (0.6, 0.8); with two classes every weight is 1 + exp(-2).
    by_hand = (np.log1p(np.exp(-6)) + np.log1p(np.exp(2))) * (1 + np.exp(-2)) / 0.7 / (3 * 2)
    close(terms["cr"], by_hand)


def test_weight_alignment():
    head = LinearHead(2, 4)
    head.weight.data, head.bias.data = tensor([[3, 4], [0, 1], [6, 8], [0, 2]]), tensor([1, 2, 3, 4])
    head.align(2)
    close(head.weight, [[3, 4], [0, 1], [3, 4], [0, 1]])
    close(head.bias, [1, 2, 3, 4])


def test_der_auxiliary_labels():
    method = grown("der", protocol_of("custom_b0_inc10", classes=20, backbone="resnet8"), 2).eval()
    images = torch.randn(3, 3, 8, 8)
    expected = F.cross_entropy(method.aux_head(method.branches[1](images)), torch.tensor([0, 1, 10]))
    close(method.loss(Batch(images, torch.tensor([3, 10, 19])))["aux"], expected.item())


def test_cosine_head():
    head = CosineHead(2, 2)
    head.weight.data = tensor([[3, 4], [2, 0]])
    close(head(tensor([[1, 2]])), [[0.983870, 0.447214]])


def test_worked_herding_and_nme():
    assert herd([HERDED], [5])[0].tolist() == [3, 2, 4, 1, 0]
    memory = Exemplars(ExemplarRule(count=3, per="class"), lambda rows: HERDED[rows])
    memory.update([np.arange(5)], [3])
    close(memory.class_means(memory.extract), [[0.793014, 0.609203]])
    assert nearest_mean(tensor([[1, 2], [5, 1]]), tensor([[0.6, 0.8], [1, 0]])).argmax(1).tolist() == [0, 1]


@given(st.lists(st.sampled_from([1, 3, 4, 9, 14]), min_size=1, max_size=5), st.integers(0, 99))
def test_batched_herding_equals_the_definition(sizes, seed):
    rng = np.random.default_rng(seed)
    classes = [rng.normal(size=(size, 6)) for size in sizes]
    classes[0][0] = 0
    counts = [min(size, 5) for size in sizes]
    for features, count, picks in zip(classes, counts, herd(list(map(torch.tensor, classes)), counts), strict=True):
        unit = features / (np.linalg.norm(features, axis=1, keepdims=True) + 1e-8)
        chosen = []
        for turn in range(1, count + 1):
            errors = np.linalg.norm(unit.mean(0) - (unit[chosen].sum(0) + unit) / turn, axis=1)
            errors[chosen] = np.inf
            chosen.append(errors.argmin())
        assert picks.tolist() == chosen


def test_balanced_pools_under_a_fixed_total():
    features = torch.cat([HERDED] * 4)
    memory = Exemplars(ExemplarRule(count=6, per="total"), lambda rows: features[rows])
    old, new = np.split(np.arange(20).reshape(4, 5), 2)
    memory.update(list(old), [3, 3])
    rng = np.random.default_rng(0)
    assert memory.pool(Pool.BALANCED_HERDED, list(new), rng).tolist() == [3, 2, 4, 8, 7, 9, 13, 12, 14, 18, 17, 19]
    drawn = {tuple(memory.pool(Pool.BALANCED_RANDOM, list(new), rng)) for _ in range(5)}
    assert len(drawn) > 1
    assert all(np.bincount(np.unique(rows) // 5).tolist() == [3] * 4 for rows in drawn)
    memory.update(list(new), [1] * 4)
    assert np.concatenate(memory.rows).tolist() == [3, 8, 13, 18]


@pytest.mark.parametrize(
    ("name", "side", "parameters"),
    [
        ("resnet14", 32, 171_856),
        ("resnet20", 32, 269_072),
        ("resnet26", 32, 366_288),
        ("resnet32", 32, 463_504),
        ("resnet10", 224, 4_905_792),
        ("resnet18", 32, 11_168_832),
        ("resnet18", 224, 11_176_512),
        ("resnet18-fine", 224, 11_168_832),
        ("resnet34", 224, 21_284_672),
    ],
)
def test_backbone_sizes(name, side, parameters):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in make_backbone(name, side).parameters()) == parameters


@pytest.mark.parametrize("training", [True, False])
def test_resnet18_computes_what_torchvisions_does(training):
    torch.manual_seed(0)
    ours, theirs = make_backbone("resnet18", 224), torchvision.models.resnet18()
    theirs.fc = nn.Identity()
    for mine, other in zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True):
        other.copy_(mine.uniform_(0.5, 1) if mine.ndim == 1 else mine)
    images = torch.randn(4, 3, 128, 128)
    torch.testing.assert_close(ours.train(training)(images), theirs.train(training)(images), atol=1e-3, rtol=1e-4)


def test_the_shortcut_keeps_every_second_pixel_and_stays_channels_last():
    maps = torch.arange(1.0, 19).view(1, 2, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    output = ZeroPadShortcut(2, 3)(maps)
    close(output, [[[[1, 3], [7, 9]], [[10, 12], [16, 18]], [[0, 0], [0, 0]]]])
    (gradient,) = torch.autograd.grad(output, maps, output)
    close(gradient, [[[[1, 0, 3], [0, 0, 0], [7, 0, 9]], [[10, 0, 12], [0, 0, 0], [16, 0, 18]]]])
    assert all(part.is_contiguous(memory_format=torch.channels_last) for part in (output, gradient))


def test_worked_foster():
    method = grown("foster", protocol_of("custom_b0_inc2", classes=4, backbone="resnet8"), 2)
    batch, boosted = Batch(tensor([[2, 0, 1, -1], [0, 1, 0, 2]]), torch.tensor([2, 3])), method.boosted
    boosted.count(None, torch.arange(4).repeat_interleave(torch.tensor([20, 20, 500, 500])))
    close(boosted.class_weights(0.96)[1:3], [1.283699, 0.716301])
    close(boosted.class_weights(0.97)[1:3], [1.373432, 0.626568])
    method.backbone = method.head = boosted.branches[0] = boosted.branches[1] = boosted.extra_head = nn.Identity()
    vars(boosted).update(head=lambda _: batch.images, old_head=lambda _: tensor([[1, 0], [0, 2]]))
    terms = method.loss(batch)
    close(torch.stack([terms["ce"], terms["extra"], terms["kd"]]), [0.569092, 0.967001, 0.649675])
    vars(boosted).update(head=lambda _: tensor([[1, 0, 2, 0], [0, 2, 0, 1]]))
    close(method.compression_loss(batch)["kd"], 1.370132)


def test_memo_passes_gradients_through_its_frozen_blocks():
    method = grown("memo", protocol_of("custom_b0_inc2", backbone="resnet8"), 3)
    set_modes(method, method.stages(method.task)[0])
    method.features(torch.randn(4, 3, 8, 8))[:, :128].sum().backward()
    assert method.backbone.layers[0].conv.weight.grad.any()
    assert [any(part.training for part in branch.modules()) for branch in method.branches] == [False, False, True]
