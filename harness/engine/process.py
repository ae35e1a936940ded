"""Settings of the process that a run computes under."""

import atexit
import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from threadpoolctl import threadpool_limits

from cilbench.protocols.protocol import Protocol

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_ANY_BLOCK, _SMALL_BLOCK = 2**31 - 1, 2**25
"""The blocks of large images leave such holes in the heap that keeping them can double the peak."""
_is_ours = False


@contextmanager
def running_on(device: torch.device, protocol: Protocol) -> Iterator[None]:
    """Sets the process up for a run, and leaves it as it was unless it is ours."""
    if _is_ours:
        _end_start_up()
    if _keeps_freed_memory(device):
        _keep_freed_memory(_ANY_BLOCK if protocol.has_small_images else _SMALL_BLOCK)
    with ExitStack() as settings:
        settings.enter_context(torch.random.fork_rng([torch.cuda.current_device()] if device.type == "cuda" else []))
        if device.type == "mps":
            settings.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        settings.enter_context(torch.enable_grad())
        if device.type == "cuda":  # with TF32, float32 would mean ten bits of mantissa on some GPUs and not on others
            settings.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False))
        # Not `torch.set_num_threads`, which changes for good how MKL threads its solvers.
        if protocol.is_tiny and torch.get_num_threads() > 1:
            settings.enter_context(threadpool_limits(1, "openmp"))
        yield


def own_the_process() -> None:
    """Lets runs tune the allocators. That cannot be undone, so it is for our commands and workers, not a notebook."""
    global _is_ours
    _is_ours = True


def release_freed_memory(device: torch.device) -> None:
    """For the end of a task. The next one's tensors are larger, and the holes that they do not fit would pile up."""
    if _keeps_freed_memory(device):
        ctypes.CDLL(None).malloc_trim(0)


def _keeps_freed_memory(device: torch.device) -> bool:
    return _is_ours and device.type == "cpu" and platform.libc_ver()[0] == "glibc"


@cache
def _end_start_up() -> None:
    """What has been imported is here to stay. From now on a cycle may hold tensors, and must not linger."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton, which PyTorch imports, lists what is left as leaks
    gc.set_threshold(700)


def _keep_freed_memory(largest: int) -> None:
    """By default glibc hands every large freed block back, and the kernel then zeroes each activation afresh."""
    for option, value in ((_M_TRIM_THRESHOLD, _ANY_BLOCK), (_M_MMAP_THRESHOLD, largest)):
        ctypes.CDLL(None).mallopt(option, value)
