"""EWC, BiC, LUCIR, PODNet, DER++, ER-ACE, FeTrIL, SSRE, IL2A and TagFex, against values from the released functions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from support import ON_CPU, close, grown, protocol_of, tensor
from torch import nn

from cilbench.engine.accounting import footprint
from cilbench.engine.growth import grow
from cilbench.methods import Batch, LinearHead
from cilbench.methods.core.backbone import Backbone
from cilbench.methods.core.registry import built_in
from cilbench.methods.parts.contrastive import info_nce
from cilbench.methods.parts.cosine import GrowingCosineHead
from cilbench.methods.podnet import nca, pooled
from cilbench.protocols.memory import MB

Z, Y = tensor([[2, 0, 1, -1], [0, 1, 0, 2]]), torch.tensor([2, 3])
FEATURES, BEFORE = tensor([[3, 4], [1, 0]]), tensor([[4, 3], [1, 1]])
W = tensor([[1, 0], [0, 1], [1, 1], [-1, 1]])
REPLAYED = Batch(tensor([[1, 0, 0, 1], [0, 2, 1, 0]]), torch.tensor([0, 1]), tensor([[2, 0, -1, -1], [0, 3, -1, 0]]))
SMALL_HEAD = tensor([[0.1, 0], [0, 0.1], [0.1, 0.1]])


def on_features(name, schedule="custom_b0_inc2", classes=4, tasks=2, dim=2):
    """With a backbone that hands its input on."""
    kind, protocol = built_in(name), protocol_of(schedule, classes=classes, backbone="resnet8")
    method = kind(kind.defaults(protocol), protocol, lambda: Backbone(nn.Identity(), dim))
    for task in protocol.tasks[:tasks]:
        grow(method, task, ON_CPU)
    return method


def test_ewc():
    method = on_features("ewc", "custom_b2_inc1", classes=3, tasks=1)
    method.head.weight.data = torch.eye(2)
    for images, labels in (([[1, 0.01], [0, 0.02]], [0, 1]), ([[2, 0.03], [1, 0]], [1, 0])):
        method.weigh(Batch(tensor(images), torch.tensor(labels)))
        method.zero_grad()
    close((method.squares.values / 2).view(2, 3)[:, :2] / tensor([0.285303, 9.3111e-5]), torch.ones(2, 2), 1e-4)
    method.finish(method.task)
    first = method.importance.clone()
    grow(method, method.protocol.tasks[1], ON_CPU)
    method.head.weight.data = tensor([[2, 1], [1, 3], [5, 5]])
    close(method.loss(Batch(FEATURES, torch.tensor([2, 2])))["penalty"], 0.332778)

    method.squares.values += 6e-5
    method.batches.values += 2
    method.finish(method.task)
    close(1e4 * method.importance, 1e4 * torch.cat([2 / 3 * first + 1e-5, torch.full((3,), 3e-5)]))


def test_bic():
    method, pair, labels = on_features("bic"), tensor([0.5, -0.4]), torch.tensor([0, 3])
    close(F.cross_entropy(method.correction(Z, pair), labels), 0.759446)
    close(method.correction_loss(pair, Z, labels), 0.767446)


def test_bic_finds_the_bias_that_made_the_labels_and_distils_it():
    torch.manual_seed(0)
    method, logits = on_features("bic", classes=6, dim=4), 3 * torch.randn(20_000, 4)
    method.config = method.config.overridden({"shift_penalty": 0}, "bic")
    method.head.weight.data = torch.eye(4)
    expected = logits * tensor([1, 1, 0.5, 0.5]) + tensor([0, 0, -1, -1])
    with torch.no_grad():
        method.correct(logits, torch.multinomial(expected.softmax(1), 1)[:, 0])
    close(method.correction.pair, [0.5, -1], 0.06)
    corrected = method(logits)
    grow(method, method.protocol.tasks[2], ON_CPU)
    close(method.teacher(logits), corrected.detach())
    close(method(logits)[:, :4], logits)


def test_lucir():
    method = on_features("lucir")
    method.head.old.data, method.head.new.data, method.head.scale.data = W[:2], W[2:].clone(), tensor(2)
    vars(method)["teacher"] = lambda _: BEFORE
    terms = method.loss(Batch(FEATURES, torch.tensor([0, 2])))
    close(torch.stack([terms["ce"], terms["features"], terms["margin"]]), [1.377419, 0.832233, 0.465685])
    assert method.loss(Batch(FEATURES, Y))["margin"] == 0
    method.head.old.data = 3 * W[:2]
    with torch.no_grad():
        method.imprint(tensor([[5, 0], [0, 1], [0, -2]]), torch.tensor([2, 2, 3]))
    close(method.head.new, [[3 / 2**0.5, 3 / 2**0.5], [0, -3]])


def test_podnet():
    close(nca(Z, Y), 1.137742)
    first, second = (pooled(tensor(values).view(1, 1, 2, 2)) for values in ([1, 2, 3, 4], [1, 0, -2, 2]))
    close((first - second).norm(), 0.284621)
    head = GrowingCosineHead(2, proxies=2)
    head.new.data = W
    close(head(FEATURES[:1]), [[0.709967, 0.735610]])


@pytest.mark.parametrize(("name", "negative"), [("lucir", True), ("podnet", True), ("replay", False)])
def test_the_last_relu_is_gone(name, negative):
    backbone = grown(name, protocol_of("custom_b0_inc2", backbone="resnet14"), 1).backbone
    features, maps = backbone.with_maps(images := torch.randn(4, 3, 8, 8))
    assert [each.shape[1:] for each in maps] == [(16, 8, 8), (32, 4, 4), (64, 2, 2)]
    assert [bool(each.min() < 0) for each in maps] == [False, False, negative]
    close(features, backbone(images).detach())


def test_derpp():
    method = on_features("derpp")
    method.head = nn.Identity()
    batch = Batch(Z, Y, torch.zeros(2, 4), torch.tensor(0), replayed=(REPLAYED, REPLAYED))
    close(sum(method.loss(batch).values()), 1.479556)
    close(batch.kept, Z)


def test_derpp_keeps_each_visit_equally_often():
    torch.manual_seed(0)
    method, kept = on_features("derpp"), torch.zeros(5000, 4)
    method.head = nn.Identity()
    for epoch in range(5):
        method.loss(Batch(torch.full((5000, 4), float(epoch)), torch.zeros(5000, dtype=int), kept, torch.tensor(epoch)))
    assert stats.chisquare(kept[:, 0].long().bincount()).pvalue > 0.01


@pytest.mark.parametrize(("labels", "loss"), [([2, 3], 0.877038), ([3, 3], 0.750110), ([2, 2], 1.877038)])
def test_er_ace(labels, loss):
    method = on_features("er-ace")
    method.logits = lambda features: features
    close(sum(method.loss(Batch(Z, torch.tensor(labels), replayed=(REPLAYED,))).values()), loss)


def test_fetril():
    method = on_features("fetril", "custom_b1_inc2", classes=3)
    method.means[0] = 2
    method.fit(features := tensor([[5, 4], [7, 8], [2, 0], [4, 2]]), torch.tensor([1, 1, 2, 2]))
    close(method.translated(list(features.split(2)))[0], [[1, 0], [3, 4]])
    close(method.svms.weight[0], [-0.252153, -0.201635])
    close(method.svms.bias[0], -0.034883)


def test_fetril_with_two_classes():
    method = on_features("fetril", tasks=1)
    method.fit(W[:2], torch.tensor([0, 1]))
    assert method(W[:2]).argmax(1).tolist() == [0, 1]


def test_ssre():
    method = grown("ssre", protocol_of("custom_b1_inc2", classes=3, backbone="resnet8"), 2)
    method.backbone, method.head, method.prototypes = nn.Identity(), LinearHead(2, 3), tensor([[2, 1], [0, 0], [0, 0]])
    method.head.weight.data = SMALL_HEAD
    vars(method)["teacher"] = lambda _: BEFORE
    terms = method.loss(Batch(FEATURES, torch.tensor([1, 2])))
    close(torch.stack([terms["ce"], terms["kd"], terms["proto"] / 10]), [0.207339, 2.159338, 1.407606])


def test_ssre_s_side_is_a_1x1_convolution_and_folds_in_without_a_change():
    torch.manual_seed(0)
    method = grown("ssre", protocol_of("custom_b0_inc2", backbone="resnet8"), 2).eval().requires_grad_(False)
    for part in method.expansions():
        for values in (part.side["weight"], part.norm.weight, part.norm.running_mean, part.norm.running_var):
            values.uniform_(0.01, 0.1)
    part, maps, images = method.expansions()[2], torch.randn(2, 16, 8, 8), torch.randn(2, 3, 8, 8)
    close(part(maps), part.norm(part.conv(maps)) + F.conv2d(maps, part.side["weight"], stride=2))
    before = method(images)
    method.finish(method.task)
    torch.testing.assert_close(method(images), before, rtol=1e-4, atol=1e-4)
    assert not part.side["weight"].any()


def test_il2a():
    method = on_features("il2a", "custom_b1_inc2", classes=3)
    method.head.weight.data, method.means[0], method.covariances[0] = (
        SMALL_HEAD,
        tensor([2, 1]),
        tensor([[2, 1], [1, 4]]),
    )
    close(method.spread_logits(torch.tensor([0])), [[0.2, 0.15, 0.35]])
    vars(method)["teacher"] = lambda _: torch.zeros(10, 2)
    method.backbone = nn.Flatten()
    close(method.loss(Batch(FEATURES.view(2, 2, 1, 1), torch.tensor([1, 2])))["proto"] / 10, 1.806356)


def test_il2a_s_mixes():
    torch.manual_seed(0)
    method, labels = on_features("il2a", "custom_b2_inc3", classes=5), 2 + torch.arange(900) % 3
    images, targets, counts = method.with_mixes(Batch(F.one_hot(labels - 2).float().view(-1, 3, 1, 1), labels))
    shares = images.flatten(1)[900:]
    assert counts.tolist() == [True] * 900 + ((shares > 0).sum(1) == 2).tolist()
    shares, pairs, own = shares[counts[900:]], targets[900:][counts[900:]], labels.repeat(4)[counts[900:]] - 2
    assert {(*row.nonzero()[:, 0].tolist(), int(label)) for row, label in zip(shares, pairs, strict=True)} == {
        (0, 1, 5),
        (0, 2, 6),
        (1, 2, 7),
    }
    expected = np.random.default_rng(0).beta(20, 20, 5000)
    expected[abs(expected - 0.5) > 0.1] = 0.5
    assert stats.ks_2samp(shares.gather(1, own[:, None])[:, 0], expected).pvalue > 0.01


def test_tagfex():
    close(info_nce(W, W, 0.2), 0.368583)
    close(info_nce(W, tensor([[2, 1], [1, 2], [1, 0], [0, 1]]), 0.2), 0.253626)


def test_tagfex_transfers_on_new_images_while_the_merged_head_is_better():
    method = grown("tagfex", protocol_of("custom_b0_inc2", backbone="resnet8"), 2)
    merged, logits = tensor([[9, 9], [2, 0]]), tensor([[5, 0], [0, 0]])
    terms = method.transfer(merged, logits, torch.tensor([-1, 0]), tensor(1))
    close(torch.stack([terms["merged"], terms["transfer"]]), [0.126928, 0.110944])
    assert method.transfer(merged, logits, torch.tensor([-1, 0]), tensor(0.1))["transfer"] == 0
    assert method.transfer(merged, logits, torch.tensor([-1, -2]), tensor(1))["merged"] == 0


def test_tagfex_s_new_branch():
    method = grown("tagfex", protocol := protocol_of("custom_b0_inc2", backbone="resnet8"), 1)
    method.train()(torch.randn(4, 3, 8, 8))
    grow(method, protocol.tasks[1], ON_CPU)
    old, new, general = (network.layers[0] for network in (*method.branches, method.general))
    close(new.conv.weight, (0.95 * old.conv.weight + 0.05 * general.conv.weight).detach())
    assert old.norm.running_mean.any() and not new.norm.running_mean.any()
    assert not method.head.weight[:2, 64:].any()


def held(name):
    protocol = protocol_of("cifar100_b0_inc10")
    return footprint(grown(name, protocol, 10, device=torch.device("meta")), 2000)


@pytest.mark.parametrize(("name", "mb"), [("ewc", 42.80), ("fetril", 0.20), ("ssre", 0.20), ("il2a", 100.20)])
def test_statistics_in_mb(name, mb):
    assert round(held(name).statistic_bytes / MB, 2) == mb


def test_other_sizes():
    replay, der, tagfex = held("replay"), held("der"), held("tagfex")
    assert held("derpp").exemplar_bytes - replay.exemplar_bytes == 400 * 2000
    assert (tagfex.params, tagfex.model_bytes - der.model_bytes) == (der.params, 4 * 14_580_288)
    assert held("podnet").params == replay.backbone_params + 10 * 100 * 512 + 1
    assert held("bic").statistic_bytes == 8
    ssre = held("ssre")
    assert (ssre.params, ssre.backbone_params) == (replay.params, replay.backbone_params)
    assert ssre.training_bytes == 4 * (replay.backbone_params + 2 * 1_220_608)  # the teacher has its own, at 0
