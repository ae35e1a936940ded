"""Which device and precision a command's runs get, and why."""

from typing import NamedTuple

import torch

from cilbench.engine.device import has_bf16
from cilbench.planning.job import Device
from cilbench.planning.options import Experiment
from cilbench.protocols.errors import UsageError
from cilbench.records.record import Precision


class Hardware(NamedTuple):
    device: Device
    precision: Precision
    place: str

    def __str__(self) -> str:
        return f"training in {self.precision} on {self.place}"


def choose_hardware(experiment: Experiment) -> Hardware:
    asked, precision = experiment.device, experiment.precision
    is_local, has_gpu = experiment.executor == "local", asked != "cpu" and torch.cuda.is_available()
    if asked == "cpu":
        return Hardware("cpu", precision or "float32", "the CPU, as --device asks")
    if not is_local:
        if asked == "auto" and not has_gpu:
            raise UsageError(
                f"this machine has no GPU, and the cluster may: with --executor {experiment.executor}, "
                "pass --device cuda or --device cpu"
            )
        # The precision is part of a run's key, so it is settled here. A worker whose GPU lacks it refuses the job.
        return Hardware("cuda", precision or "bf16", "the cluster's GPUs")
    if not has_gpu:
        if asked == "cuda":
            raise UsageError(f"--device cuda: {_why_no_gpu()}")
        return Hardware("cpu", precision or "float32", f"the CPU, since {_why_no_gpu()}")
    name = torch.cuda.get_device_name()
    if precision == "bf16" and not has_bf16():
        raise UsageError(f"--precision bf16: this GPU ({name}) has none")
    return Hardware("cuda", precision or ("bf16" if has_bf16() else "float32"), name)


def _why_no_gpu() -> str:
    if torch.backends.mps.is_available():
        return "Apple's GPUs are not supported"
    if not (torch.version.cuda or torch.version.hip):
        return f"this PyTorch ({torch.__version__}) was built without CUDA"
    toolkit = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
    return f"PyTorch sees no GPU with a driver for {toolkit}"
