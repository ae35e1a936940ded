import pytest
import torch
from support import close, grown, protocol_of, tensor
from torch import nn

from cilbench.methods import Batch
from cilbench.methods.core.registry import built_in
from cilbench.methods.parts.autoencoders import AutoEncoders
from cilbench.methods.parts.losses import confusion_reduction, confusion_weights


def test_worked_example():
    sample, axis = torch.arange(5.0)[:, None], torch.arange(4.0)
    label, latent = torch.arange(3.0)[:, None, None], torch.arange(2.0)
    features = ((3 * sample + 2 * axis) % 7 / 4).requires_grad_()
    method = grown("create", protocol_of("custom_b2_inc1", classes=3), 2, {"lambda": 1, "beta": 2})
    method.backbone, method.head = nn.Identity(), AutoEncoders(4, 2)
    method.head.encoders.data = torch.sin(1 + label + 2 * latent[:, None] + 3 * axis) / 2
    method.head.decoders.data = torch.cos(1 + 2 * label + axis[:, None] + 5 * latent)
    del method.teacher
    method.teacher = lambda _: torch.cat([-(sample + 1) / 10, -(5 - sample) / 4], dim=1)

    terms = method.loss(Batch(features, torch.tensor([0, 1, 0, 2, 1])))
    sum(terms.values()).backward()

    scores = method(features)
    close(scores[0], [-0.278296, -0.399300, -0.306155])
    close(scores[4], [-0.337911, -0.246933, -0.318833])
    close(confusion_weights(scores, 2), [1.631000, 1.283768, 1.180110, 1.402713, 1.205851])
    close(torch.stack([terms["ce"], terms["cr"], terms["kd"]]), [1.085949, 1.920894, 2.769324])
    close(features.grad[0], [-0.766741, 0.738942, -0.673972, 0.595513])


@pytest.mark.parametrize(("classes", "dim", "batch"), [(1, 3, 2), (7, 16, 5), (70, 512, 40)])
def test_stacked_head_equals_a_loop_over_classes(classes, dim, batch):
    torch.manual_seed(0)
    head = AutoEncoders(dim, 4)
    head.add_classes(classes)
    features = torch.rand(batch, dim, dtype=torch.float64, requires_grad=True)
    inputs, upstream = [features, *head.double().parameters()], torch.randn(batch, classes)
    looped = [
        (torch.tanh(torch.tanh(features @ e.T) @ d.T) - features).abs().sum(1) for e, d in zip(*inputs[1:], strict=True)
    ]
    expected, actual = -0.1 * torch.stack(looped, dim=1), head(features)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad((scores * upstream).sum(), inputs) for scores in (actual, expected))
    )


def test_confusion_loss_is_finite_when_an_anchor_is_far_from_everything():
    similarity = (50 * torch.eye(3)).requires_grad_()
    loss = confusion_reduction(similarity, torch.zeros(3, 1), torch.zeros(3, dtype=torch.long), beta=2)
    loss.backward()
    close(loss, tensor(2.0).log() / 0.7)
    assert similarity.grad.isfinite().all()


@pytest.mark.parametrize(
    ("name", "batch", "epochs", "rates", "beta", "latent"),
    [
        ("cifar100_b0_inc10", 128, 120, [0.1, 0.1, 0.1, 0.01], 4, 32),
        ("cifar100_b0_inc20", 128, 120, [0.01] * 4, 2, 32),
        ("cifar100_b50_inc10", 128, 120, [0.01, 0.001, 0.001, 0.001], 2, 32),
        ("cifar100_b50_inc5", 128, 120, [0.001] * 4, 2, 32),
        ("cub_b0_inc20", 128, 170, [0.1] * 4, 2, 32),
        ("cub_b100_inc20", 64, 170, [0.1] * 4, 2, 32),
        ("imagenet100_b0_inc10", 256, 120, [0.1, 0.1, 0.01, 0.01], 5, 64),
        ("imagenet100_b50_inc5", 128, 120, [0.001] * 4, 2, 64),
    ],
)
def test_published_recipes(name, batch, epochs, rates, beta, latent):
    protocol = protocol_of(name)
    method = grown("create", protocol, 1, device=torch.device("meta"))
    recipes = [method.stages(task)[0].recipe for task in protocol.tasks[1:5]]
    assert [recipe.lr for recipe in recipes] == pytest.approx(rates)
    assert {(recipe.batch_size, recipe.epochs) for recipe in recipes} == {(batch, epochs)}
    assert (method.config.beta, method.config.latent, method.config.lambda_) == (beta, latent, 1)


def test_an_unlisted_schedule_names_the_row_it_borrows():
    assert built_in("create").defaults(protocol_of("cifar100_b0_inc25")).source.endswith("CIFAR-100 B0 Inc20")


@pytest.mark.parametrize(
    ("name", "backbone", "expected"),
    [
        ("cifar100_b0_inc10", "resnet18", 1),
        ("cifar100_b0_inc10", "resnet32", 0.025),
        ("cifar10_b0_inc2", "resnet18", 0.025),
    ],
)
def test_lambda_off_the_published_conditions(name, backbone, expected):
    assert built_in("create").defaults(protocol_of(name, backbone=backbone)).lambda_ == expected
