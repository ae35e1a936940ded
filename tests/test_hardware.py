"""Which device and precision a run gets."""

import pytest
import torch
from support import QUICK, protocol_of

import cilbench
from cilbench.planning.hardware import choose_hardware
from cilbench.planning.options import Experiment


def chosen(protocol, **options):
    return choose_hardware(Experiment.of(methods="replay", protocol=protocol, **options), protocol_of(protocol))[:2]


@pytest.mark.parametrize(
    ("is_native", "protocol", "options", "precision"),
    [
        (True, "cifar100_b0_inc10", {}, "bf16"),
        (False, "cifar100_b0_inc10", {}, "float32"),
        (True, "digits_b0_inc2", {}, "float32"),
        (True, "cifar100_b0_inc10", {"precision": "float32"}, "float32"),
        (True, "cifar100_b0_inc10", {"executor": "slurm"}, "float32"),
    ],
)
def test_a_cpu_defaults_to_bf16_where_it_is_native_and_faster(is_native, protocol, options, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    assert chosen(protocol, device="cpu", **options) == ("cpu", precision)


@pytest.mark.parametrize("is_native", [True, False])
def test_a_loaded_model_never_emulates_bf16(is_native, tiny, monkeypatch):
    options = {"data": tiny, "backbone": "resnet8", "epochs_scale": 0.001, "device": "cpu", "precision": "bf16"}
    (folder,) = cilbench.run("replay", "custom_b0_inc6", **options).folder
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    assert cilbench.load(folder).method.backbone.mixed_precision == is_native


def test_apples_gpu_is_used_only_when_asked_for_and_never_for_float64(cli, tiny, monkeypatch):
    command = f"run --methods acil --protocol custom_b0_inc3 {QUICK} --device mps --data"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert "--device mps needs a Mac" in cli(command, tiny).err
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (chosen("digits_b0_inc2"), chosen("digits_b0_inc2", device="mps")) == (
        ("cpu", "float32"),
        ("mps", "float32"),
    )
    refused = cli(command, tiny)
    assert refused.status == 2 and "acil keeps float64 tensors" in refused.err
