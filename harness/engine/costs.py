"""What a method costs beside its storage: operations to predict, and memory to train."""

import os
from collections.abc import Callable
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cilbench.data.feed import Feed
from cilbench.engine.evaluation import nearest_mean
from cilbench.methods import Method

_QUIET = "KINETO_LOG_LEVEL"


@torch.no_grad()
def flops_per_image(method: Method[Any], feed: Feed, class_means: Tensor | None) -> int:
    """By PyTorch's counter, for the headline classifier. It is what one more image adds to a batch."""

    def count(images: Tensor) -> int:
        # The counter does not know the CPU's fused attention.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            features = method.eval().features(images)

            if method.headline == "nme" and class_means is not None:
                nearest_mean(features, class_means)
            else:
                method.classify(features)
        return counter.get_total_flops()

    images = next(feed.plain(np.zeros(3, dtype=int)))
    return count(images) - count(images[:2])


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """Does the work, and returns the most that PyTorch's allocator held for it at one time, if that can be told."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    # Apple's allocator reports no peak, and our profile would end the user's own.
    if device.type != "cpu" or getattr(profiler, "_is_profiler_enabled", False):
        work()
        return None
    was_set = _QUIET in os.environ
    os.environ.setdefault(_QUIET, "6")  # or the profiler prints each start and stop
    try:
        with profiler.profile(profile_memory=True) as profile:
            work()
    finally:
        if not was_set:
            del os.environ[_QUIET]
    events = profile.kineto_results.events() if profile.kineto_results else []
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(accumulate((size for _, size in changes), initial=0))


def held_bytes(method: nn.Module) -> int:
    """Teachers and training-only heads included."""
    return sum(tensor.nbytes for tensor in chain(method.parameters(), method.buffers()))
