"""timm backbones, with weights from a file so that no test needs the hub."""

import signal
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import METHODS, VIT_METHODS, lean, weights, write_npz

import cilbench
from cilbench.methods.parts.backbones import Backbone


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timm")
    torch.manual_seed(0)
    for name in ("test_resnet", "test_vit"):
        torch.save(timm.create_model(name).state_dict(), folder / f"{name}.pth")
    data = write_npz(folder / "data.npz", [3] * 4)
    return lambda name: {
        "backbone": f"timm:{name}",
        "weights": folder / f"{name}.pth",
        "data": data,
        "epochs_scale": 0.01,
    }


@pytest.mark.parametrize(
    ("method", "backbone"),
    [(name, "test_vit") for name in METHODS if name != "ssre"]  # it needs our own blocks
    + [(name, "test_resnet") for name in METHODS if name not in ("ssre", *VIT_METHODS)],
)
def test_every_method_starts_from_the_weights(method, backbone, options):
    (folder,) = cilbench.run(method, "custom_b0_inc2", set=lean(method), **options(backbone)).folder
    given = max(
        torch.load(options(backbone)["weights"]).items(), key=lambda item: item[1].numel() * (item[1].ndim == 4)
    )
    learnt = [tensor for name, tensor in weights(folder).items() if tensor.shape == given[1].shape]
    assert max(torch.cosine_similarity(tensor.flatten(), given[1].flatten(), dim=0) for tensor in learnt) > 0.95


def test_frozen_features_are_extracted_once(options, monkeypatch, tmp_path):
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "cache"))
    forward, seen = Backbone.forward, []  # all but the probes of two and three images at a run's end
    monkeypatch.setattr(
        Backbone, "forward", lambda self, images: seen.append(len(images) * (len(images) > 3)) or forward(self, images)
    )
    cilbench.run("simplecil", "custom_b0_inc2", **options("test_vit"))
    assert sum(seen) == 12 + 12
    frame = cilbench.run(
        "fecam,ranpac,acil",
        "custom_b0_inc2,custom_b3_inc1",
        seeds=[1, 2],
        set=lean("acil") | lean("ranpac"),
        **options("test_vit"),
    )
    assert sum(seen) == 24
    assert frame[frame.method == "fecam"]["last"].nunique() == 1


def test_a_pass_for_frozen_features_stops_soon_and_goes_on_from_there(options, cli, monkeypatch, tmp_path):
    def counting(self, images):
        seen.append(len(images) * (len(images) > 3))
        if sum(seen) == stop_at:
            signal.raise_signal(signal.SIGTERM)
        return forward(self, images)

    forward, seen, stop_at = Backbone.forward, [], None
    monkeypatch.setattr(Backbone, "forward", counting)
    data, file = write_npz("many.npz", [66] * 4), options("test_vit")["weights"]
    command = f"run --methods simplecil --protocol custom_b0_inc2 --backbone timm:test_vit --data {data} --weights"
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "unbroken cache"))
    assert cli(command, file, "--out", "unbroken").status == 0

    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "cache"))
    seen.clear()
    stop_at = 8
    assert cli(command, file).status == 128 + signal.SIGTERM
    assert sum(seen) == 256  # a file holds 32 batches of 8
    stop_at = None
    assert cli(command, file).status == 0
    assert sum(seen) == 264 + 12
    resumed, unbroken = (np.load(next(Path(out).rglob("features.npz")))["features"] for out in ("results", "unbroken"))
    np.testing.assert_array_equal(resumed, unbroken)


def test_large_images_get_the_models_own_preprocessing(options):
    data = write_npz("large.npz", [2] * 2, side=70)
    (folder,) = cilbench.run("simplecil", "custom_b0_inc1", **options("test_vit") | {"data": data}).folder
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)).resize((310, 200))
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(timm.create_model("test_vit")))
    torch.testing.assert_close(cilbench.load(folder).preprocess(image), theirs(image), atol=0.02, rtol=0)
    trained = cilbench.run("replay", "custom_b0_inc1", **options("test_vit") | {"data": data})
    assert trained["extra_mb"][0] == 4 * 3 * 70 * 70 / 2**20


@pytest.mark.parametrize(("model", "expected"), [("resnet18", [0.01, 20, 0.005]), ("test_vit", [0.001, 20, 0.001])])
def test_rates_suit_pretrained_weights(model, expected, cli):
    rows = cli(f"list create --protocol cub_b0_inc20 --backbone timm:{model} --format json").rows
    settings = {row["setting"]: row["default"] for row in rows}
    assert [settings[f"create.{name}"] for name in ("base.lr", "base.epochs", "balance.lr")] == expected


def test_mistakes_are_named(cli, options):
    command = "run --methods create --protocol digits_b0_inc2 --epochs-scale 0.01 --backbone"
    assert "did you mean 'resnet18.a1_in1k'" in cli(command, "timm:resnet18.a1_in1").err
    result = cli(command, "timm:test_vit", "--weights", options("test_resnet")["weights"])
    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert "cannot load the weights" in result.err
