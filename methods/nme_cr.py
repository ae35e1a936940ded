"""The ablation "NME + L_CR" of CREATE's supplement, for which no code was released."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from cilbench.methods import (
    Batch,
    Range,
    register,
)
from cilbench.methods.icarl import Icarl, IcarlConfig
from cilbench.methods.parts.losses import confusion_reduction


class NmeCrConfig(IcarlConfig):
    lambda_: NonNegativeFloat = 1.0
    """Weight of the confusion-reduction loss L_CR."""
    beta: NonNegativeFloat = 2.0
    """How fast a sample's extra weight in L_CR fades as its two best logits part."""


@register("nme-cr")
class NmeCr(Icarl):
    """iCaRL with CREATE's contrastive loss on the backbone's own features, and no auto-encoders."""

    title = "NME + L_CR"
    tunable = Icarl.tunable | {"lambda": Range(0.03, 10)}
    config: NmeCrConfig

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        logits, latents = self.head(features), F.normalize(features, dim=1)
        confusion = confusion_reduction(latents @ latents.T, logits, batch.labels, self.config.beta)
        return self.terms(logits, batch) | {"cr": self.config.lambda_ * confusion}

    base_loss = loss
