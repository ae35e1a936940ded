"""Copies from the host that do not make it wait for a GPU."""

import numpy as np
import torch
from torch import Tensor


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """In pinned memory if it is bound for a GPU: from any other, a copy waits for all the work before it."""
    return tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(torch.from_numpy(array), device).to(device, non_blocking=True)
