"""`--backbone file.py:Class`: the user's own network, fixed like an outside method's code."""

from dataclasses import dataclass
from pathlib import Path

import torch

from cilbench.engine.growth import Network
from cilbench.engine.tensors import state_digest
from cilbench.protocols.errors import UsageError
from cilbench.protocols.protocol import OwnBackbone
from cilbench.protocols.values import digest
from cilbench.reuse.code import imports, our_digest
from cilbench.reuse.methods import explained, files_digest, read_file
from cilbench.reuse.outside import OutsideCode
from cilbench.sources import SourceFile


@dataclass(frozen=True)
class FixedBackbone:
    entry: str
    files: tuple[SourceFile, ...]

    def network(self) -> Network:
        module, _, name = self.entry.partition(":")
        return getattr(OutsideCode(self.files).load(module), name)

    def described(self, side: int) -> OwnBackbone:
        """Builds it once, to find its width and the weights that it may load for itself."""
        problem = "cannot be made without arguments"
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(0)
                network = self.network()().eval()
                problem = f"cannot take {side} px images"
                features = network(torch.zeros(2, 3, side, side))
        except Exception as error:
            raise UsageError(f"the backbone {self.entry} {problem}: {explained(error)}") from error
        if not isinstance(features, torch.Tensor) or features.ndim != 2 or len(features) != 2:
            found = tuple(features.shape) if isinstance(features, torch.Tensor) else type(features).__name__
            raise UsageError(f"the backbone {self.entry} must return images x features, and for 2 images gave {found}")
        ours = our_digest(*(name for file in self.files for name in imports(file)))
        code = digest(files_digest(self.entry, self.files), ours, state_digest(network))[:12]
        return OwnBackbone(entry=self.entry, code=code, dim=features.shape[1])


def fix_backbone(reference: str) -> FixedBackbone:
    path, _, name = reference.rpartition(":")
    if not path.endswith(".py"):
        raise UsageError(f"name the class too, as in {reference}:MyNetwork")
    module, imported, files = read_file(Path(path).expanduser(), "backbone")
    if not callable(getattr(imported, name, None)):
        raise UsageError(f"{path} has no class or function '{name}'")
    return FixedBackbone(f"{module}:{name}", files)
