"""A schedule with every condition resolved."""

import math
from typing import Literal, Self

from cilbench.protocols.augmentation import Augment, Distortions, for_large_images
from cilbench.protocols.datasets import DATASETS, SMALL_SIDE, Colour, Dataset, Interpolation, custom_dataset
from cilbench.protocols.memory import ExemplarRule
from cilbench.protocols.schedule import Schedule, Task, class_order
from cilbench.protocols.values import Value

CROP_RATIOS = (3 / 4, 4 / 3)
Preprocess = Literal["model", "pilot", "pilot-uncropped"]
_PILOTS_SMALLEST_CROP = 0.05


class Pretrained(Value):
    """What a pre-trained backbone brings with it, beside its normalisation."""

    input_side: int
    interpolation: Interpolation
    test_crop: float
    """The share of a large image's short side that the central crop keeps."""
    weights: str = ""
    """A hash of the weights, known once they are fetched."""
    preprocess: Preprocess = "model"
    """Whose way with the pixels this is. LAMDA-PILOT's treats small images as it does large ones."""


class OwnBackbone(Value):
    """A network from the user's file."""

    entry: str
    """`module:Class` in the run's copy of its code."""
    code: str
    """A hash of that code and of the weights that it starts with."""
    dim: int


class Protocol(Schedule):
    """The conditions that all methods in a table share."""

    classes: int
    side: int
    mean: Colour
    std: Colour
    backbone: str
    augment: Augment
    exemplars: ExemplarRule | None
    cache_side: int | None
    """Large images whose short side is longer than this are shrunk to it when they are cached."""
    pretrained: Pretrained | None = None
    own_backbone: OwnBackbone | None = None
    resized: bool = False
    """Whether `side` is not the dataset's own."""
    order: tuple[int, ...] | None = None
    """The labels in the order in which they are learnt, where no seed decides that."""

    @classmethod
    def standard(cls, schedule: Schedule, dataset: Dataset) -> Self:
        schedule.split(dataset.classes)
        total = None if schedule.base else dataset.b0_memory_total
        # At this size even the smallest and narrowest training crop is not enlarged.
        lossless_side = math.ceil(dataset.side / math.sqrt(dataset.smallest_crop * CROP_RATIOS[0]))
        return cls(
            dataset=schedule.dataset,
            base=schedule.base,
            step=schedule.step,
            sizes=schedule.sizes,
            classes=dataset.classes,
            side=dataset.side,
            mean=dataset.mean,
            std=dataset.std,
            backbone=(dataset.large_base_backbone if schedule.base else None) or dataset.backbone,
            augment=dataset.augment,
            exemplars=ExemplarRule(count=total, per="total") if total else ExemplarRule(count=20, per="class"),
            cache_side=lossless_side if dataset.side > SMALL_SIDE else None,
        )

    @property
    def tasks(self) -> list[Task]:
        return self.split(self.classes)

    @property
    def has_small_images(self) -> bool:
        return self.side <= SMALL_SIDE

    @property
    def input_side(self) -> int:
        """Images are charged at `side`, even if a pre-trained backbone needs them larger."""
        return self.pretrained.input_side if self.pretrained else self.side

    @property
    def preprocess(self) -> Preprocess:
        return self.pretrained.preprocess if self.pretrained else "model"

    @property
    def crops_images(self) -> bool:
        """Whether they are cropped straight to the input. Otherwise they are enlarged after their augmentation."""
        return not self.has_small_images or self.preprocess != "model"

    @property
    def augmented_side(self) -> int:
        return self.input_side if self.crops_images else self.side

    @property
    def smallest_crop(self) -> float:
        return self.facts.smallest_crop if self.preprocess == "model" else _PILOTS_SMALLEST_CROP

    @property
    def distortions(self) -> Distortions:
        is_enlarged_first = self.has_small_images and self.crops_images
        return (for_large_images() if is_enlarged_first else self.facts.augmentations)[self.augment]

    @property
    def facts(self) -> Dataset:
        """For the user's own data, without the numbers of images."""
        known = DATASETS.get(self.dataset) or custom_dataset(self.classes, self.side, 0, 0)
        return known.changed(self.classes, self.side)

    def class_order(self, seed: int) -> list[int]:
        return list(self.order or class_order(self.classes, seed))

    @property
    def is_tiny(self) -> bool:
        """Whether its operations are so small that sharing them out over cores costs more than doing them."""
        return self.side <= 8 and self.backbone in ("resnet8", "vit-toy")
