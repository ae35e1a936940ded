"""Where and in what precision a run computes."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from cilbench.methods.parts.backbones import Backbone
from cilbench.protocols.errors import UsageError
from cilbench.protocols.protocol import Protocol
from cilbench.reporting.records import Precision

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: PyTorch sees no CUDA device")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def default_precision(device: torch.device) -> Precision:
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"


@contextmanager
def running_on(device: torch.device, protocol: Protocol) -> Iterator[None]:
    """Sets the process up for a run, and gives the caller its threads and random state back afterwards."""
    threads = torch.get_num_threads()
    _tune_for(device)
    if protocol.side <= 8 and protocol.backbone == "resnet8":
        torch.set_num_threads(1)  # operations this small cost more to share out than to do
    try:
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if device.type == "cuda" else []):
            yield
    finally:
        if torch.get_num_threads() != threads:  # setting it at all changes how MKL threads its solvers
            torch.set_num_threads(threads)


def _tune_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc":
        # By default glibc hands every large freed block back, and the kernel then zeroes each activation afresh.
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)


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


def describe_environment(device: torch.device) -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        **{package: version(package) for package in ("cilbench", "torch", "torchvision", "numpy", "pillow")},
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
