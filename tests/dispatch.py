"""Stand-ins for what only a GPU has, built on the operations that PyTorch dispatches."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cilbench.engine.capture import Recorder


class Operations(TorchDispatchMode):
    """Notes each operation with the very tensors and numbers that it got and gave."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        # Aliases, since an operation such as `unsqueeze_` may later change a tensor's shape.
        self.calls.append(
            tree_map_only(torch.Tensor, torch.Tensor.detach, (operation, arguments, options or {}, result))
        )
        return result

    @property
    def kernels(self):
        """Views and allocations launch nothing."""
        return [call for call in self.calls if _computes(call[0])]


def _computes(operation):
    is_view = operation.is_view or torch.Tag.inplace_view in operation.tags or "_unsafe_view" in operation.name()
    return operation.namespace == "aten" and not is_view and "empty" not in operation.name()


class Tape(Recorder):
    """Like a CUDA graph: no Python runs again, so numbers and addresses stay as they were, and draws are made anew."""

    def __init__(self, device, learnt, replays):
        super().__init__(device)
        self.learnt, self.replays = learnt, replays

    def record(self, work):
        before, generator = copy.deepcopy([tensor.detach() for tensor in self.learnt()]), torch.get_rng_state()
        with Operations() as seen:
            work()
        assert not any("_local_scalar_dense" in call[0].name() for call in seen.calls), "a value was read"
        for tensor, values in zip(self.learnt(), before, strict=True):  # recording does none of the work
            tensor.detach().copy_(values)
        torch.set_rng_state(generator)

        @torch.no_grad()
        def replay():
            self.replays.append(len(seen.kernels))
            for operation, arguments, options, result in seen.kernels:
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay
