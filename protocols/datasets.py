"""Facts about each dataset, known without reading it."""

from dataclasses import dataclass, field, replace
from typing import Literal

from cilbench.protocols.augmentation import (
    Augment,
    Augmentations,
    Distortions,
    added_to,
    for_large_images,
    for_small_images,
)

Colour = tuple[float, float, float]
Family = Literal["digits", "CIFAR-100", "CUB-200", "ImageNet-100"]
Interpolation = Literal["bilinear", "bicubic"]

SMALL_SIDE = 64
"""Images up to this many pixels a side are stored as squares and shifted; larger ones are cropped at random."""
LARGE_SIDE = 224


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str


@dataclass(frozen=True)
class Dataset:
    name: str
    title: str
    classes: int
    side: int
    train_images: int
    test_images: int
    family: Family
    """The dataset whose training recipes the methods use on this one."""
    mean: Colour = (0.485, 0.456, 0.406)
    std: Colour = (0.229, 0.224, 0.225)
    backbone: str = "resnet18"
    large_base_backbone: str | None = None
    augment: Augment = "strong"
    augmentations: Augmentations = field(default_factory=for_large_images)
    smallest_crop: float = 0.08
    """The least share of a large image's area that a training crop covers."""
    test_interpolation: Interpolation = "bilinear"
    b0_memory_total: int | None = None
    archive: Archive | None = None
    is_built_in: bool = False
    has_own_split: bool = True
    """False where we hold out a fifth of the images, unless the user's copy is split already."""
    standard_schedules: tuple[str, ...] = ()

    def changed(self, classes: int, side: int) -> "Dataset":
        """With some of its classes, or at another size."""
        if self.name == CUSTOM:
            return custom_dataset(classes, side, self.train_images, self.test_images)
        keeps_augmentations = self.is_built_in or side == self.side or min(side, self.side) > SMALL_SIDE
        others = for_small_images(side) if side <= SMALL_SIDE else for_large_images()
        return replace(
            self, classes=classes, side=side, augmentations=self.augmentations if keeps_augmentations else others
        )

    def nominal_class_sizes(self) -> list[int]:
        """The training images spread evenly over the classes, for planning without data."""
        size, extra = divmod(self.train_images, self.classes)
        return [size + (label < extra) for label in range(self.classes)]


_CIFAR100 = Dataset(
    "cifar100", "CIFAR-100", 100, 32, 50_000, 10_000, "CIFAR-100",
    augmentations=for_small_images(32),
    mean=(0.5071, 0.4867, 0.4408),
    std=(0.2675, 0.2565, 0.2761),
    b0_memory_total=2000,
    archive=Archive("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
    standard_schedules=("b0_inc5", "b0_inc10", "b0_inc20", "b50_inc5", "b50_inc10", "b50_inc50"),
)  # fmt: skip
_CIFAR10 = Dataset(
    "cifar10", "CIFAR-10", 10, 32, 50_000, 10_000, "CIFAR-100",
    augmentations=for_small_images(32),
    mean=(0.4914, 0.4822, 0.4465),
    std=(0.2023, 0.1994, 0.2010),
    b0_memory_total=2000,
    archive=Archive("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
    standard_schedules=("b0_inc2",),
)  # fmt: skip
_CUB = Dataset(
    "cub", "CUB-200", 200, LARGE_SIDE, 9_430, 2_358, "CUB-200",
    augmentations=added_to(Distortions(hole_fill=127), "fixmatch", hole=16),
    smallest_crop=0.05,
    has_own_split=False,
    test_interpolation="bicubic",
    mean=(0.0, 0.0, 0.0),
    std=(1.0, 1.0, 1.0),
    large_base_backbone="resnet18-fine",
    archive=Archive(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz", "97eceeb196236b17998738112f37df78"
    ),
    standard_schedules=("b0_inc20", "b100_inc20"),
)  # fmt: skip
_IMAGENET100 = Dataset(
    "imagenet100", "ImageNet-100", 100, LARGE_SIDE, 130_000, 5_000, "ImageNet-100",
    large_base_backbone="resnet18-fine",
    b0_memory_total=2000,
    standard_schedules=("b0_inc10", "b0_inc20", "b50_inc5", "b50_inc10"),
)  # fmt: skip
_IMAGENET1000 = Dataset(
    "imagenet1000", "ImageNet-1000", 1000, LARGE_SIDE, 1_281_167, 50_000, "ImageNet-100",
    large_base_backbone="resnet18-fine",
    b0_memory_total=20_000,
    standard_schedules=("b0_inc100", "b500_inc100"),
)  # fmt: skip
_DIGITS = Dataset(
    "digits", "Digits", 10, 8, 1_437, 360, "digits",
    augmentations=added_to(Distortions(shift=1, flip=False), "cifar10", hole=4),
    is_built_in=True,
    mean=(0.305, 0.305, 0.305),
    std=(0.376, 0.376, 0.376),
    backbone="resnet8",
    augment="basic",
    standard_schedules=("b0_inc2", "b4_inc2"),
)  # fmt: skip
_CUB_OFFICIAL = replace(
    _CUB, name="cub-official", title="CUB-200 (official)", train_images=5_994, test_images=5_794, has_own_split=True
)
_TINY_IMAGENET = Dataset(
    "tiny-imagenet", "Tiny-ImageNet", 200, 64, 100_000, 10_000, "CIFAR-100",
    augment="basic",
    augmentations=for_small_images(64),
    archive=Archive("http://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de"),
    standard_schedules=("b0_inc20", "b100_inc20"),
)  # fmt: skip
_IMAGENET_R = Dataset(
    "imagenet-r", "ImageNet-R", 200, LARGE_SIDE, 24_000, 6_000, "ImageNet-100",
    augment="basic",
    has_own_split=False,
    archive=Archive("https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar", "a61312130a589d0ca1a8fca1f2bd3337"),
    standard_schedules=("b0_inc20",),
)  # fmt: skip
_IMAGENET_A = replace(
    _IMAGENET_R, name="imagenet-a", title="ImageNet-A", train_images=6_000, test_images=1_500,
    archive=Archive("https://people.eecs.berkeley.edu/~hendrycks/imagenet-a.tar", "c3e55429088dc681f30d81f4726b6595"),
)  # fmt: skip

DATASETS = {
    dataset.name: dataset
    for dataset in (
        _DIGITS,
        _CIFAR10,
        _CIFAR100,
        _CUB,
        _CUB_OFFICIAL,
        _TINY_IMAGENET,
        _IMAGENET100,
        _IMAGENET1000,
        _IMAGENET_R,
        _IMAGENET_A,
    )
}
CUSTOM = "custom"


def custom_dataset(classes: int, side: int, train_images: int, test_images: int) -> Dataset:
    """The user's own data. Small images are treated like CIFAR-100's; large ones like ImageNet's, on CUB's recipes."""
    large = Dataset(CUSTOM, "Custom", classes, side, train_images, test_images, "CUB-200", augment="basic")
    if side > SMALL_SIDE:
        return large
    like = _CIFAR100
    return replace(large, family=like.family, mean=like.mean, std=like.std, augmentations=for_small_images(side))
