"""Where and in what precision a run computes."""

import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from cilbench.engine.conditions import Conditions
from cilbench.methods.core.backbone import Backbone
from cilbench.records.record import Precision

APPLE_GPU = "Apple's GPU"
_ARITHMETIC = ("device", "gpu", "cpu", "precision", "compile", "threads", "torch")


def has_bf16() -> bool:
    """Whether this machine's GPU has it in hardware."""
    return torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_has_bf16() -> bool:
    """Whether this is an x86 processor with it in hardware. Emulated, it is many times slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def place(method: nn.Module, device: torch.device, precision: Precision) -> None:
    method.to(device)
    for module in method.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        if isinstance(module, Backbone):
            module.mixed_precision = precision == "bf16"


def seed_torch(device: torch.device, *position: int) -> None:
    """Randomness depends on where a run is, never on how it got there."""
    seed = int(np.random.SeedSequence(position).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def describe_environment(conditions: Conditions) -> dict[str, Any]:
    device = conditions.device
    return {
        "python": platform.python_version(),
        **{package: version(package) for package in ("cilbench", "torch", "torchvision", "numpy", "pillow")},
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else {"mps": APPLE_GPU}.get(device.type),
        "device": device.type,
        "precision": conditions.precision,
        "compile": conditions.compile,
    }


def arithmetic(environment: dict[str, Any]) -> dict[str, Any]:
    """The part of an environment that can change a result's last digits."""
    on_the_host = ("cpu", "threads") if environment.get("device") == "cuda" else ()
    return {name: environment.get(name) for name in _ARITHMETIC if name not in on_the_host}


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
