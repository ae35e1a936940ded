"""The way through a ViT, and what the engine offers the methods that tune one."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision.transforms as T
from PIL import Image
from support import CPU, ON_CPU, ROOT, close, protocol_of, weights, write_npz
from timm.models import VisionTransformer
from torch import nn

import cilbench
from cilbench.data.feed import Feed
from cilbench.data.store import Images
from cilbench.engine.batches import Reading
from cilbench.engine.modes import training
from cilbench.engine.training import Trainer
from cilbench.methods import Drawn, Recipe, Train
from cilbench.methods.core.backbone import Backbone
from cilbench.methods.parts import adapters as adapters_module
from cilbench.methods.parts import prompting
from cilbench.methods.parts.vit import STANDARD_VIT, embed, encode, require_vit
from cilbench.methods.replay import Replay
from cilbench.methods.simplecil import SimpleCil
from cilbench.planning.options import Experiment
from cilbench.planning.plans import make_plans
from cilbench.reuse.methods import fix_method
from cilbench.testing import check

IMAGES = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def small_vit(**options):
    torch.manual_seed(0)
    vit = VisionTransformer(8, 4, num_classes=0, embed_dim=12, depth=3, num_heads=3, **options).eval()
    for parameter in vit.parameters():
        nn.init.normal_(parameter, std=0.3)
    return Backbone(vit, 12)


def ours(backbone, **additions):
    return encode(backbone, embed(backbone, IMAGES), **additions)


@pytest.mark.parametrize(
    "options", [{}, {"no_embed_class": True}, {"pre_norm": True}, {"init_values": 0.1}, {"dynamic_img_size": True}]
)
def test_with_nothing_added_it_is_timms_own_pass(options):
    backbone = small_vit(**options)
    require_vit(backbone, "it", protocol_of("digits_b0_inc2"))
    close(ours(backbone), backbone(IMAGES))


@pytest.mark.parametrize(
    "options", [{"qk_norm": True}, {"reg_tokens": 1}, {"global_pool": "avg"}, {"global_pool": "map"}, {"fc_norm": True}]
)
def test_a_vit_that_does_more_is_refused(options):
    with pytest.raises(cilbench.UsageError, match="needs a plain ViT"):
        require_vit(small_vit(**options), "it", protocol_of("digits_b0_inc2"))


def test_prompts_are_further_tokens():
    backbone, prompts = small_vit(), torch.randn(3, 2, 12)
    vit = backbone.layers
    tokens = torch.cat([prompts + vit.pos_embed[:, :1], vit._pos_embed(vit.patch_embed(IMAGES))], dim=1)
    close(ours(backbone, prompts=prompts), vit.norm(vit.blocks(tokens))[:, :2].mean(1))


def test_a_prefix_is_further_keys_and_values():
    backbone, prefixes = small_vit(), [torch.randn(2, 4, 12), torch.randn(3, 2, 1, 12), torch.randn(2, 1, 12)]
    actual = ours(backbone, prefixes=prefixes)

    def by_hand(attention, tokens, prefix):
        queries, keys, values = attention.qkv(tokens).split(12, dim=1)
        keys, values = torch.cat([prefix[0], keys]), torch.cat([prefix[1], values])
        heads = zip(*(part.split(4, dim=1) for part in (queries, keys, values)), strict=True)
        return attention.proj(torch.cat([(query @ key.T / 2).softmax(1) @ value for query, key, value in heads], dim=1))

    for block, prefix in zip(backbone.layers.blocks, prefixes, strict=True):
        block.attn.register_forward_hook(
            lambda attention, inputs, _, prefix=prefix: torch.stack(
                [by_hand(attention, *each) for each in zip(inputs[0], prefix.expand(3, -1, -1, -1), strict=True)]
            )
        )
    close(actual, backbone(IMAGES))


def test_an_adapter_runs_beside_the_mlp_half():
    backbone, adapters, read = small_vit(), [nn.Linear(12, 12) for _ in range(3)], []
    actual = ours(backbone, adapters=adapters)
    for block, adapter in zip(backbone.layers.blocks, adapters, strict=True):
        block.norm2.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
        block.register_forward_hook(lambda _, __, output, adapter=adapter: output + adapter(read[-1]))
    close(actual, backbone(IMAGES))


@torch.no_grad()
def test_lora_is_a_change_of_the_key_and_value_weights():
    backbone, lora = small_vit(), [nn.Linear(12, 24, bias=False) for _ in range(2)]
    actual = ours(backbone, lora=lora)
    for block, change in zip(backbone.layers.blocks, lora, strict=False):
        block.attn.qkv.weight[12:] += change.weight
    close(actual, backbone(IMAGES))


def test_it_runs_in_the_backbones_precision():
    backbone, seen = small_vit(), []
    exact, backbone.mixed_precision = ours(backbone), True
    rounded = ours(backbone, adapters=[lambda tokens: seen.append(F.linear(tokens, torch.eye(12)).dtype) or 0])
    assert (seen, rounded.dtype) == ([torch.bfloat16], torch.float32)
    close(rounded, exact, 0.05)


def test_schedules():
    quarter = Recipe(epochs=20, lr=1, schedule="quarter-cosine")
    close([quarter.lr_at(epoch) for epoch in (0, 1, 2, 19)], [1, 1, 0.996652, 0.097400])
    assert quarter.but(epochs=1).lr_at(0) == 1
    assert {quarter.but(schedule="constant").lr_at(epoch) for epoch in range(20)} == {1}


def trained(network, stage):
    """Takes all the steps of a stage that draws its own inputs."""
    protocol = protocol_of("digits_b0_inc2")
    feed = Feed(Images(np.empty(0), np.ones((1, 2), dtype=int), np.zeros(1, dtype=int)), [0], protocol, CPU)
    with training(network, stage):
        list(Trainer(network, stage, Reading(feed, np.arange(stage.data.count)), [0], ON_CPU).steps())


def test_single_parameters_and_rate_factors():
    network = nn.ParameterDict({name: torch.zeros(()) for name in ("slow", "usual", "unnamed")})
    network.part = nn.ParameterDict({name: torch.zeros(()) for name in ("fast", "frozen")})
    stage = Train(
        "learn",
        lambda _: {"sum": sum(network.parameters())},
        Recipe(epochs=1, lr=1, weight_decay=0),
        data=Drawn(lambda: (torch.zeros(2), torch.zeros(2)), 2),
        trains=[network.slow, network.usual, network.part],
        freezes=[network.part.frozen],
        rate_factors={network.slow: 0.25, network.part: 2},
    )
    trained(network, stage)
    moved = {name: -value.item() for name, value in network.state_dict().items()}
    assert moved == {"slow": 0.25, "usual": 1, "unnamed": 0, "part.fast": 2, "part.frozen": 0}


def test_each_epoch_is_one_fresh_draw_in_shuffled_batches():
    network, seen = nn.Linear(1, 1), []

    def loss(batch):
        seen.append(batch)
        return {"sum": network.bias.sum()}

    def stage(count):
        drawn = Drawn(lambda: (torch.arange(7) + torch.rand(7), torch.arange(7)), count)
        return Train("learn", loss, Recipe(epochs=2, lr=1, batch_size=3), data=drawn)

    trained(network, stage(7))
    assert [(int(batch.epoch), len(batch.labels)) for batch in seen] == [(0, 3), (0, 4), (1, 3), (1, 4)]
    inputs, labels = (torch.cat([batch[field] for batch in seen]).view(2, 7) for field in (0, 1))
    assert torch.equal(inputs.long(), labels) and len(inputs.unique()) == 14
    assert sorted(labels[0]) == sorted(labels[1]) == list(range(7)) != labels[0].tolist()
    with pytest.raises(ValueError, match="drew 7 inputs and 7 labels, not 8"):
        trained(network, stage(8))


def test_the_standard_vit_is_taken_and_named(cli):
    result = cli("run --dry-run --methods l2p,ease --protocol cifar100_b0_inc10")
    assert result.err.count("will use ViT-B/16 from ImageNet-21K") == 1
    assert STANDARD_VIT in result.out
    mixed = cli("run --dry-run --methods l2p,icarl --protocol cifar100_b0_inc10")
    assert mixed.status == 2 and f"pass --backbone {STANDARD_VIT} for all of them" in mixed.err
    for words in ("l2p", "ranpac --set ranpac.adapters=true"):
        refused = cli(f"run --dry-run --protocol cifar100_b0_inc10 --backbone resnet18 --methods {words}")
        assert refused.status == 2 and "resnet18 is not one" in refused.err


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit").state_dict(), folder / "vit.pth")
    data = write_npz(folder / "data.npz", [4] * 6, side=32)
    return {"backbone": "timm:test_vit", "weights": folder / "vit.pth", "data": data, "epochs_scale": 0.01}


@pytest.mark.parametrize(("preprocess", "resized"), [("pilot", 182), ("pilot-uncropped", 160)])
def test_the_releases_test_images(preprocess, resized, pretrained, cli):
    (folder,) = cilbench.run("simplecil", "custom_b0_inc3", preprocess=preprocess, **pretrained).folder
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((32, 32))
    theirs = T.Compose([T.Resize(resized, T.InterpolationMode.BICUBIC), T.CenterCrop(160), T.ToTensor()])
    torch.testing.assert_close(cilbench.load(folder).preprocess(image), theirs(image), atol=0.01, rtol=0)
    assert "LAMDA-PILOT's preprocessing (raw pixels with crops at 160 px" in cli("table --format markdown").out
    assert f"--preprocess {preprocess}" in (folder / "record.json").read_text()


def test_the_releases_training_images_are_only_cropped_and_flipped():
    (plan,) = make_plans(Experiment.of(methods="l2p", protocol="cifar100_b0_inc10", preprocess="pilot"))
    y, x = np.mgrid[:32, :32] * 8
    ramps = np.stack([y, x, np.full_like(x, 51)], axis=2).astype(np.uint8)
    feed = Feed(Images(ramps.flatten(), np.full((1, 2), 32), np.zeros(1, dtype=int)), [0], plan.protocol, CPU)
    (batch,) = feed.augmented(np.zeros(200, dtype=int), 200, [0])
    close(batch.images[:, 2], torch.full((200, 224, 224), 0.2))
    heights, widths = ((batch.images[:, axis, -1, -1] - batch.images[:, axis, 0, 0]) * 255 / 8 for axis in (0, 1))
    areas = (heights + 1) * (widths.abs() + 1) / 32**2
    assert 0.04 < areas.min() < 0.08 and areas.max() > 0.85 and 70 < (widths < 0).sum() < 130


def test_preprocessing_needs_pretrained_weights(cli):
    assert (
        "--preprocess needs --backbone timm:"
        in cli("run --methods der --protocol digits_b0_inc2 --preprocess pilot").err
    )


@pytest.mark.parametrize(
    ("method", "settings", "passes"),
    [
        ("ease", {}, 24 + 8 * (1 + 2 + 3) + 3 * 18),  # training, the means, and each test image under each set
        ("aper", {}, 8 + 24 + 18),
        ("ranpac", {"adapters": True, "width": 40}, 8 + 24 + 18),
        ("l2p", {}, 24),  # the queries of training images
    ],
)
def test_features_that_cannot_change_are_computed_once(method, settings, passes, pretrained, monkeypatch, tmp_path):
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("cilbench.launch.one_run._if_possible", lambda *_: None)
    cilbench.run("simplecil", "custom_b0_inc2", **pretrained)
    seen = []
    for module in (adapters_module, prompting):
        monkeypatch.setattr(
            module, "encode", lambda *given, **more: seen.append(len(given[1])) or encode(*given, **more)
        )
    monkeypatch.setattr(Backbone, "forward", lambda *_: pytest.fail("the plain features are in the cache"))
    cilbench.run(method, "custom_b0_inc2", set={method: settings}, **pretrained)
    assert sum(seen) == passes


def test_a_part_that_does_change_is_computed_again(pretrained):
    class Mistaken(Replay):
        def fixed_parts(self):
            return [self.backbone]

        def features(self, images, fixed=None):
            return self.backbone(images) if fixed is None else fixed

    frame = cilbench.run([Mistaken, "replay"], "custom_b0_inc2", precision="float32", **pretrained)
    close(*(np.load(Path(folder, "features.npz"))["features"] for folder in frame.folder), 0.01)


def test_blocks_may_be_wrapped_in_build(pretrained):
    class Wrapping(SimpleCil):
        def build(self):
            super().build()
            vit = self.backbone.layers
            vit.blocks = nn.Sequential(*(nn.Sequential(nn.LayerNorm(64), block) for block in vit.blocks))

    (folder,) = cilbench.run(Wrapping, "custom_b0_inc3", **pretrained).folder
    given = torch.load(pretrained["weights"])["blocks.3.mlp.fc1.weight"]
    assert torch.equal(weights(folder)["backbone.layers.blocks.3.1.mlp.fc1.weight"], given)


def test_the_guides_adapter_method_is_short_keeps_the_contract_and_learns():
    path = ROOT / "docs/examples/gentle_adapters.py"
    assert path.read_text() in (ROOT / "docs/extending.md").read_text()
    assert len(path.read_text().splitlines()) < 50
    check(fix_method(f"{path}:Gentle").kind)
    options = {"data": write_npz(Path("data.npz"), [32] * 4), "set": {"gentle.learn": {"lr": 0.01, "epochs": 15}}}
    assert cilbench.run(f"{path}:Gentle", "custom_b0_inc4", backbone="vit-toy", **options)["last"][0] > 90
