"""Default settings that several methods start from, and all of those for `digits`.

This file is outside the hash of a run's code, since all that it yields is settings and a run's key holds those. So
nothing that computes belongs here.
"""

from typing import Any, Literal

from cilbench.methods.core.config import FromScratch, MethodConfig, Recipe
from cilbench.protocols.datasets import Family
from cilbench.protocols.protocol import Protocol

SURVEY_SOURCE = "the code of the CIL survey (Zhou et al., TPAMI 2024)"
SURVEY_BASE = FromScratch(epochs=200, lr=0.1, milestones=(60, 120, 170))
MAMMOTH_SOURCE = "Mammoth's, for CIFAR-100"
MAMMOTH = FromScratch(epochs=50, lr=0.03, batch_size=32, momentum=0, weight_decay=0, milestones=(35, 45), decay=0.2)
PASS_ADAM = FromScratch(epochs=101, lr=1e-3, batch_size=64, weight_decay=2e-4, optimizer="adam", milestones=(45, 90))


def survey_recipe(epochs: int, *milestones: int) -> FromScratch:
    """The survey's recipe for tasks after the first."""
    return FromScratch(epochs=epochs, lr=0.1, milestones=milestones, weight_decay=2e-4)


DIGITS = FromScratch(epochs=30, lr=0.02, batch_size=32)
DIGITS_FROZEN = FromScratch.like(DIGITS, lr=0.002)
"""For a backbone that is frozen after the first task: a gentler rate keeps its features general."""
_DIGITS_ADAM = FromScratch(epochs=20, lr=1e-3, batch_size=32, weight_decay=2e-4, optimizer="adam")
_DIGITS_ADAM_FASTER = FromScratch.like(_DIGITS_ADAM, lr=0.005)

_UNPUBLISHED: dict[Family, dict[str, dict[str, Any]]] = {
    "digits": {
        "linear": {"base": DIGITS, "learn": DIGITS, "compress": FromScratch.like(DIGITS, weight_decay=0)},
        "joint": {"base": DIGITS},
        "create": {"base": DIGITS, "learn": DIGITS, "balance": FromScratch.like(DIGITS, epochs=10, lr=0.005)},
        "beef": {"base": DIGITS, "expand": DIGITS, "fuse": FromScratch.like(DIGITS, lr=0.05)},
        # At the published weights the small network cannot move, and learns no new class.
        "pass": {"base": _DIGITS_ADAM, "learn": _DIGITS_ADAM, "kd_weight": 0.2, "proto_weight": 1},
        "fecam": {"base": DIGITS_FROZEN},
        "simplecil": {"base": DIGITS_FROZEN},
        "ranpac": {"base": DIGITS_FROZEN, "width": 1000, "ridge": None},
        "acil": {"base": DIGITS_FROZEN, "width": 1000, "ridge": 0.1},
        "lucir": {"base": DIGITS, "learn": DIGITS},
        "podnet": {"base": DIGITS, "learn": DIGITS, "balance": FromScratch.like(DIGITS, epochs=10, lr=0.005)},
        "derpp": {"learn": DIGITS},
        "er-ace": {"learn": DIGITS},
        "tagfex": {"projection": 64},
        "fetril": {"base": DIGITS_FROZEN},
        "ssre": {"base": _DIGITS_ADAM, "learn": _DIGITS_ADAM_FASTER, "kd_weight": 0.1, "proto_weight": 0.3},
        "il2a": {"base": _DIGITS_ADAM, "learn": _DIGITS_ADAM_FASTER, "kd_weight": 2},
    }
}


def unpublished(method: str, protocol: Protocol) -> dict[str, Any]:
    """Our own settings, chosen on validation images, for data that no paper gives any for. Otherwise nothing."""
    family = protocol.facts.family
    ours = _UNPUBLISHED.get(family, {}).get(method)
    return {"source": f"none published; ours for {family}", **ours} if ours else {}


ADAPTERS = Recipe(epochs=20, lr=0.01, batch_size=48)
ADAPTERS_ON_IMAGENET_R = Recipe(epochs=10, lr=0.05, batch_size=16, weight_decay=5e-3)


def adam_on_vit(epochs: int, lr: float, batch_size: int, schedule: Literal["constant", "quarter-cosine"]) -> Recipe:
    return Recipe(epochs=epochs, lr=lr, batch_size=batch_size, optimizer="adam", weight_decay=0, schedule=schedule)


def released_for_vit(
    whose: str,
    protocol: Protocol,
    cifar: dict[str, Any],
    imagenet_r: dict[str, Any],
    cub: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Small images get CIFAR-100's settings. Large ones get ImageNet-R's, unless some were released for CUB."""
    if protocol.facts.family in ("CIFAR-100", "digits"):
        return {"source": f"{whose}, for CIFAR-100", **cifar}
    if protocol.facts.family == "CUB-200" and cub:
        return {"source": f"{whose}, for CUB", **cub}
    return {"source": f"{whose}, for ImageNet-R", **imagenet_r}


def fitting_16_gb[ConfigT: MethodConfig](config: ConfigT, protocol: Protocol, batch_size: int) -> ConfigT:
    """For a method that has no recipe for CUB, and whose usual batches would not fit such a GPU there."""
    if protocol.facts.family != "CUB-200":
        return config
    smaller = {name: type(own).like(own, batch_size=batch_size) for name, own in config.recipes().items()}
    return config.departing(f"batches of {batch_size}, to fit 16 GB", **smaller)
