"""Which device and precision a command's runs get, and why."""

from typing import NamedTuple

import torch

from cilbench.engine.device import APPLE_GPU, cpu_has_bf16, has_bf16
from cilbench.planning.job import Device
from cilbench.planning.options import Experiment
from cilbench.protocols.errors import UsageError
from cilbench.protocols.protocol import Protocol
from cilbench.records.record import Precision


class Hardware(NamedTuple):
    device: Device
    precision: Precision
    place: str

    def __str__(self) -> str:
        return f"training in {self.precision} on {self.place}"


def choose_hardware(experiment: Experiment, protocol: Protocol) -> Hardware:
    asked, precision = experiment.device, experiment.precision
    is_local, has_gpu = experiment.executor == "local", asked != "cpu" and torch.cuda.is_available()
    # A cluster's processors are unknown here, and tiny layers spend more on converting than they save.
    on_cpu = precision or ("bf16" if is_local and cpu_has_bf16() and not protocol.is_tiny else "float32")
    if asked == "cpu":
        return Hardware("cpu", on_cpu, "the CPU, as --device asks")
    if asked == "mps":
        if not (is_local and torch.backends.mps.is_available()):
            raise UsageError("--device mps needs a Mac whose GPU PyTorch can use, and --executor local")
        return Hardware("mps", precision or "float32", f"{APPLE_GPU}, on which cilbench has never been tried")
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
        return Hardware("cpu", on_cpu, f"the CPU, since {_why_no_gpu()}")
    name = torch.cuda.get_device_name()
    if precision == "bf16" and not has_bf16():
        raise UsageError(f"--precision bf16: this GPU ({name}) has none")
    return Hardware("cuda", precision or ("bf16" if has_bf16() else "float32"), name)


def expected_precision(experiment: Experiment, protocol: Protocol) -> Precision:
    """For a dry run, which may be made on another machine than the run."""
    if experiment.device == "cpu" or (experiment.device == "auto" and experiment.executor == "local"):
        return choose_hardware(experiment, protocol).precision
    lacks_bf16 = experiment.device == "mps" or (torch.cuda.is_available() and not has_bf16())
    return experiment.precision or ("float32" if lacks_bf16 else "bf16")


def _why_no_gpu() -> str:
    if torch.backends.mps.is_available():
        return "Apple's GPU is untried, and used only with --device mps"
    if not (torch.version.cuda or torch.version.hip):
        return f"this PyTorch ({torch.__version__}) was built without CUDA"
    toolkit = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
    return f"PyTorch sees no GPU with a driver for {toolkit}"
