"""float64, on whichever device has it."""

from torch import Tensor


def in_float64(values: Tensor) -> Tensor:
    """Apple's GPUs have none, so from there the values move to the CPU."""
    return (values.cpu() if values.is_mps else values).double()
