"""Avalanche's Replay doing the work of `cilbench run --methods replay`, to be timed beside it.

pip install avalanche-lib
/usr/bin/time python benchmarks/avalanche_replay.py minicifar.npz 0.1

Both train our ResNet-32 on custom_b10_inc5 with the same epochs, augmentation and optimiser. Avalanche adds a whole
batch from its memory to each batch of new images, so its later tasks do more work than ours, which shuffle them in.
"""

import sys

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.training import Replay
from PIL import Image
from torchvision import transforms

from cilbench.methods.parts.backbones import make_backbone
from cilbench.methods.replay import ReplayConfig
from cilbench.protocols.datasets import DATASETS
from cilbench.protocols.schedule import class_order


class Pictures(torch.utils.data.Dataset):
    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.images, self.targets = images, labels.tolist()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self.images[index]), self.targets[index]


def main() -> None:
    data, scale, facts = np.load(sys.argv[1]), float(sys.argv[2]), DATASETS["cifar100"]
    plain = [transforms.ToTensor(), transforms.Normalize(facts.mean, facts.std)]
    random = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ColorJitter(63 / 255)]
    benchmark = nc_benchmark(
        *(as_classification_dataset(Pictures(data[f"x_{split}"], data[f"y_{split}"])) for split in ("train", "test")),
        n_experiences=3,
        task_labels=False,
        per_exp_classes={0: 10},
        fixed_class_order=class_order(20, 1993),
        train_transform=transforms.Compose(random + plain),
        eval_transform=transforms.Compose(plain),
    )
    model = torch.nn.Sequential(make_backbone("resnet32", 32), torch.nn.Linear(64, 20))
    strategy = Replay(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4),
        criterion=torch.nn.CrossEntropyLoss(),
        mem_size=400,
        train_mb_size=128,
        eval_mb_size=128,
        evaluator=None,
    )
    config = ReplayConfig()
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train_epochs = (config.learn if task else config.base).scaled(scale).epochs
        strategy.train(experience, num_workers=0)
        strategy.eval(benchmark.test_stream[: task + 1], num_workers=0)


if __name__ == "__main__":
    main()
