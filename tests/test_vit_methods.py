"""The methods that tune a ViT, against values from the released functions."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import ON_CPU, VIT_METHODS, close, grown, on_standard_vit, protocol_of, tensor, write_npz
from timm.models import VisionTransformer

import cilbench
from cilbench.engine.accounting import footprint
from cilbench.engine.growth import grow
from cilbench.methods import Batch
from cilbench.methods.core.backbone import Backbone
from cilbench.methods.core.registry import built_in
from cilbench.methods.parts.vit import embed, encode
from cilbench.testing import check

TOY = protocol_of("custom_b0_inc2", backbone="vit-toy")
IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _without_gradients(request):
    with torch.set_grad_enabled("contract" in request.node.name):
        yield


def narrow(name, width, tasks=1, protocol=TOY, **settings):
    """On a ViT of one block."""
    kind = built_in(name)

    def backbone():
        return Backbone(VisionTransformer(8, 4, num_classes=0, embed_dim=width, depth=1, num_heads=1), width)

    method = kind(kind.defaults(protocol).overridden(settings, name), protocol, backbone)
    for task in protocol.tasks[:tasks]:
        grow(method, task, ON_CPU)
    return method


def watch_additions(name, monkeypatch):
    given = {}
    monkeypatch.setattr(f"cilbench.methods.{name}.encode", lambda *_, **additions: given.update(additions))
    return given


def test_l2p_votes_in_training_alone(monkeypatch):
    method, given = narrow("l2p", 2, pool=3, chosen=2, length=1), watch_additions("l2p", monkeypatch)
    method.keys.copy_(tensor([[1, 0], [3, 4], [-1, 1]]))
    method.prompts.copy_(torch.arange(3.0).view(3, 1, 1))
    queries = tensor([[2, 1], [3, -1], [-1, 2]])
    method.prompted(queries, queries)
    close(given["prompts"][..., 0].sort().values, [[0, 1], [0, 1], [1, 2]])
    close(method.prompted_in_training(queries, queries)[1]["keys"], -0.1 * 1.017922)
    close(given["prompts"][..., 0].sort().values, [[0, 1]] * 3)


def test_dualprompt_gives_each_image_its_own_keys_and_values(monkeypatch):
    method = narrow("dualprompt", 2, tasks=2, shared_blocks=0, task_blocks=1, task_length=1)
    assert torch.equal(*method.prefixes) and not torch.equal(*method.keys)
    given = watch_additions("dualprompt", monkeypatch)
    for task, (prefix, key) in enumerate(zip(method.prefixes, method.keys, strict=True)):
        prefix.copy_(tensor([10 + task, 20 + task]).view(1, 2, 1, 1))
        key.copy_(torch.eye(2)[task])
    queries = tensor([[4, 3], [0, 1]])
    method.prompted(queries, queries)
    close(given["prefixes"][0][:, :, 0, 0], [[10, 20], [11, 21]])
    close(method.prompted_in_training(queries, queries)[1]["key"], -0.1 * (0.6 + 1) / 2)


def test_coda_prompt_mixes():
    method = narrow("coda-prompt", 2, blocks=1, components=6, length=1)
    method.keys[0].copy_(tensor([[1, 0], [3, 4]]))
    method.masks[0].copy_(tensor([[1, 1], [1, -2]]))
    method.prefixes[0].copy_(tensor([[1, 0, 0, 1], [0, 2, 1, 1]]))
    close(method.mixed_prefixes(tensor([[2, 1]]))[0, 0, :, 0], [[0.894427, -0.282843], [-0.141421, 0.753006]])


def test_coda_prompts_components_start_orthonormal():
    method = grown("coda-prompt", TOY, 3, {"components": 10})
    for components in (method.keys, method.masks, method.prefixes):
        close(components.joined() @ components.joined().mT, torch.eye(9).expand(5, 9, 9))


def test_ease():
    method = narrow("ease", 2)
    method.fit(tensor([[1, 0], [0, 1]]), torch.tensor([0, 1]))
    close(method.classify(tensor([[3, 4]])), [[0.6, 0.8]])
    grow(method, TOY.tasks[1], ON_CPU)
    method.fit(tensor([[3, 4, 2, 0], [-1, 0, 0, 1]]), torch.tensor([2, 3]))
    close(method.means[:2, 1], [[1.664037, 0.167982], [1.379949, 0.310026]])
    close(method.classify(tensor([[2, 1, 1, 1]])), [[0.971882, 0.531704, 0.796549, 0.617664]])


@pytest.mark.parametrize(("name", "copies"), [("aper", 2), ("ease", 1)])
def test_fresh_adapters_change_nothing(name, copies):
    method = grown(name, TOY, 1).train()
    close(method.features(IMAGES), method.backbone(IMAGES).repeat(1, copies))


def test_slcas_alignment_loss():
    method = narrow("slca", 2, tasks=2)
    for head, bias in zip(method.head, ([3, 4], [0, 1]), strict=True):
        head.bias.copy_(tensor(bias))
    close(method.alignment_loss(Batch(torch.zeros(1, 2), torch.tensor([0])))["ce"], 3.368432)


def test_slca_draws_from_each_class_in_unequal_tasks():
    protocol = protocol_of("custom_b2_inc1", classes=3)
    method = narrow("slca", 2, protocol=protocol, draws=40_000)
    method.fit(tensor([[9, 0], [11, 2], [10, -2], [0, 20]]), torch.tensor([0, 0, 0, 1]))
    grow(method, protocol.tasks[1], ON_CPU)
    method.fit(tensor([[-10, 0], [-10, 2]]), torch.tensor([2, 2]))
    assert all(map(torch.equal, method.head.parameters(), method.unaligned.parameters()))
    features, labels = method.draw()
    classes = [features[labels == label] for label in range(3)]
    close(torch.stack([own.mean(0) for own in classes]), [[9.5, 0], [0, 19], [-10, 1]], 0.05)
    close(classes[0].T.cov(), [[1, 1], [1, 4]], 0.1)
    close(classes[1].T.cov(), 1e-4 * torch.eye(2))


def test_inflora_protects_ever_more_directions():
    protocol = protocol_of("custom_b0_inc1", classes=10)
    method = narrow("inflora", 6, tasks=0, protocol=protocol, rank=1)
    steps = [
        ([10, 4, 2, 1, 0.5, 0.1], 0, [1, 0, 0, 0, 0, 0]),
        ([5, 1, 4, 3, 0.5, 0.1], 2, [1, 0, 1, 1, 0, 0]),
        ([1, 1, 1, 1, 3, 0.1], 4, [1, 1, 1, 1, 1, 0]),
    ]
    for task, (moments, strongest_free, protected) in zip(protocol.tasks, steps, strict=False):
        grow(method, task, ON_CPU)
        method.moments.values.copy_(tensor(moments).diag())
        method.choose_directions()
        close(method.lora[0].down.abs(), F.one_hot(torch.tensor([strongest_free]), 6) / 3**0.5)
        method.moments.values.copy_(tensor(moments).diag())
        method.protect()
        close(method.protected[0], tensor(protected).diag())


def test_inflora_measures_in_float32_and_merges_what_it_learnt():
    method = grown("inflora", TOY, 1).eval()
    vit, method.backbone.mixed_precision = method.backbone.layers, True
    method.measure(Batch(IMAGES, None))
    read = vit.blocks[0].norm1(embed(method.backbone, IMAGES)).flatten(0, 1)
    close(method.moments.values[0], read.T @ read, 1e-3)
    method.backbone.mixed_precision = False
    method.choose_directions()
    close(encode(method.backbone, embed(method.backbone, IMAGES), lora=method.lora), method.backbone(IMAGES))
    for lora in method.lora:
        lora.up.normal_()
    learnt = encode(method.backbone, embed(method.backbone, IMAGES), lora=method.lora)
    method.finish(method.task)
    close(method.backbone(IMAGES), learnt, 1e-4)


@pytest.mark.parametrize(
    ("name", "megabytes"),
    list(zip(VIT_METHODS, [0.47, 1.26, 14.94, 5.12, 48.31, 225.88, 27.29], strict=True)),
)
def test_what_is_stored_beside_one_vit(name, megabytes):
    protocol = on_standard_vit(protocol_of("cifar100_b0_inc10"))
    held = footprint(grown(name, protocol, 10, device=torch.device("meta")), 0)
    assert held.backbone_params == 85_798_656
    assert (held.model_bytes + held.statistic_bytes - 4 * 85_798_656) / 2**20 == pytest.approx(megabytes, abs=0.005)


def test_ranpacs_adapters_are_charged_and_keep_the_contract():
    protocol = on_standard_vit(protocol_of("cifar100_b0_inc10"))
    plain, adapted = (
        footprint(grown("ranpac", protocol, 10, {"adapters": flag}, torch.device("meta")), 0) for flag in (False, True)
    )
    assert adapted.model_bytes - plain.model_bytes == 4 * 1_189_632
    check(built_in("ranpac"), {"adapters": True, "width": 40}, backbone="vit-toy")


@pytest.mark.parametrize("name", VIT_METHODS)
def test_the_released_recipes_are_not_capped(name):
    kind, protocol = built_in(name), protocol_of("imagenet-r_b0_inc20")
    config = kind.defaults_on(on_standard_vit(protocol))
    assert config.settings() == kind.defaults(protocol).settings() and not config.notes()


@pytest.mark.parametrize("name", VIT_METHODS)
def test_each_learns_a_first_task(name):
    stage, data = "base" if name == "aper" else "learn", write_npz(Path("data.npz"), [16] * 4, side=4)
    recipe = {"epochs": 15, "batch_size": 16, "lr": 0.02}  # the released ones are for pre-trained weights
    frame = cilbench.run(name, "custom_b0_inc4", data=data, backbone="vit-toy", set={name: {stage: recipe}})
    assert frame["last"][0] > 90
