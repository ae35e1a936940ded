"""CREATE's classifier: one small auto-encoder per class, stacked so that no step loops over classes."""

import torch
from torch import Tensor, nn

from cilbench.methods.parts.heads import appended, uniform, wide_linear

_VALUES_IN_CACHE = 2**20


class AutoEncoders(nn.Module):
    def __init__(self, dim: int, latent: int) -> None:
        super().__init__()
        self.encoders = nn.Parameter(torch.empty(0, latent, dim))
        self.decoders = nn.Parameter(torch.empty(0, dim, latent))

    def add_classes(self, count: int) -> None:
        _, latent, dim = self.encoders.shape
        self.encoders = appended(self.encoders, uniform(count, latent, dim, bound=dim**-0.5))
        self.decoders = appended(self.decoders, uniform(count, dim, latent, bound=latent**-0.5))

    def encode(self, features: Tensor) -> Tensor:
        """Every class's latent of every feature: batch x classes x latent."""
        return wide_linear(features, self.encoders.flatten(0, 1)).tanh().unflatten(1, self.encoders.shape[:2])

    def score(self, features: Tensor, latents: Tensor) -> Tensor:
        """Minus a tenth of each class's L1 reconstruction error."""
        # The reconstructions are by far the largest tensor: a CPU takes them in blocks that stay in its cache.
        together = max(1, _VALUES_IN_CACHE // features.numel()) if features.is_cpu else len(self.decoders)
        blocks = zip((2 * latents).transpose(0, 1).split(together), self.decoders.split(together), strict=True)
        # |tanh(x) - f| = 2 |sigmoid(2x) - (f + 1) / 2|, and sigmoid is the faster kernel.
        offset = -(features + 1) / 2
        errors = [torch.bmm(own, decoders.mT).sigmoid_().add(offset).abs().sum(2) for own, decoders in blocks]
        return (-0.2 * torch.cat(errors).T).clamp(min=-500)

    def forward(self, features: Tensor) -> Tensor:
        return self.score(features, self.encode(features))


def own_class_similarity(latents: Tensor, labels: Tensor) -> Tensor:
    """Entry (a, j) compares samples a and j in the latent space of a's class."""
    own = labels[:, None] == torch.arange(latents.shape[1], device=labels.device)
    return (latents * own[:, :, None]).flatten(1) @ latents.flatten(1).T
