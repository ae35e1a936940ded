"""What each named augmentation does to a kind of image, as numbers. The data path carries them out."""

from dataclasses import dataclass, replace
from typing import Literal

Augment = Literal["basic", "cutout", "autoaugment", "strong"]
PolicyName = Literal["cifar10", "imagenet", "fixmatch"]

_BRIGHTNESS = 63 / 255


@dataclass(frozen=True)
class Distortions:
    """Everything after the random resized crop of large images, in the order of these fields."""

    shift: int = 0
    flip: bool = True
    brightness: float = 0
    policy: PolicyName | None = None
    hole: int = 0
    hole_fill: int = 0


Augmentations = dict[Augment, Distortions]


def added_to(basic: Distortions, policy: PolicyName, hole: int) -> Augmentations:
    return {
        "basic": basic,
        "cutout": replace(basic, hole=hole),
        "autoaugment": replace(basic, policy=policy),
        "strong": replace(basic, policy=policy, hole=hole),
    }


def for_small_images(side: int) -> Augmentations:
    return added_to(Distortions(shift=min(4, side // 4), brightness=_BRIGHTNESS), "cifar10", hole=min(16, side // 2))


def for_large_images() -> Augmentations:
    with_policy = Distortions(brightness=_BRIGHTNESS, policy="imagenet")
    return {"basic": Distortions(), "cutout": Distortions(hole=16), "autoaugment": with_policy, "strong": with_policy}
