"""`--compile graphs`: a whole step is recorded once and replayed, so that the host launches one thing for hundreds."""

from collections.abc import Callable, Collection
from itertools import chain

import torch
from torch import nn

from cilbench.methods import Batch
from cilbench.protocols.errors import Failure

Work = Callable[[], object]


class Recorder:
    """Only CUDA has graphs. Elsewhere, to replay is to do the work again on the same buffers."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def warm_up(self, work: Work) -> None:
        work()

    def record(self, work: Work) -> Work:
        """Does none of the work, and returns what does it."""
        return work


class CudaRecorder(Recorder):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # The graphs share their memory: they never run at once, and leave nothing in it that is read later.
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Work) -> None:
        """On the stream that will record, since libraries keep their workspaces by stream."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            work()
        torch.cuda.current_stream().wait_stream(self.stream)

    def record(self, work: Work) -> Work:
        graph, host_generator = torch.cuda.CUDAGraph(), torch.get_rng_state()
        # The thread that loads images goes on pinning memory meanwhile.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            work()
        if not torch.equal(host_generator, torch.get_rng_state()):
            raise Failure("--compile graphs would repeat one draw for ever: draw on the batch's device, not on the CPU")
        return graph.replay


def recorder_for(device: torch.device) -> Recorder:
    return (CudaRecorder if device.type == "cuda" else Recorder)(device)


class CapturedStep:
    """Steps eagerly until it has met batches of all the `sizes`. Then it records a step for each, and replays those."""

    def __init__(
        self,
        step: Callable[[Batch], None],
        method: nn.Module,
        optimizer: torch.optim.Optimizer,
        sizes: Collection[int],
        device: torch.device,
    ) -> None:
        self.step, self.method, self.optimizer = step, method, optimizer
        self.recorder, self.unmet = recorder_for(device), set(sizes)
        self.recorded: dict[int, tuple[Batch, Work]] = {}

    def __call__(self, batch: Batch, may_record: bool) -> None:
        size = len(batch.labels)
        if self.unmet or not may_record:
            self._warm_up(batch)
            self.unmet.discard(size)
            return
        if size not in self.recorded:
            self.recorded[size] = self._record(batch)
        static, replay = self.recorded[size]
        for buffer, values in zip(static.tensors(), batch.tensors(), strict=True):
            buffer.copy_(values)
        replay()
        if batch.kept is not None and static.kept is not None:
            batch.kept.copy_(static.kept)

    def _warm_up(self, batch: Batch) -> None:
        """It settles the choice of kernels and makes the optimiser's state, neither of which can be recorded."""
        before = dict(chain(self.method.named_parameters(), self.method.named_buffers()))
        self.recorder.warm_up(lambda: self.step(batch))
        for name, tensor in chain(self.method.named_parameters(), self.method.named_buffers()):
            if before.get(name) is not tensor:
                raise Failure(f"--compile graphs cannot replay a loss that assigns to '{name}': change it in place")

    def _record(self, batch: Batch) -> tuple[Batch, Work]:
        static = batch.map(torch.clone)
        self._set_capturable(True)
        try:
            return static, self.recorder.record(lambda: self.step(static))
        finally:
            self._set_capturable(False)

    def _set_capturable(self, is_recording: bool) -> None:
        """Adam insists on it while it is recorded, and warns of it at any other time."""
        for group in self.optimizer.param_groups:
            group["capturable"] = is_recording
