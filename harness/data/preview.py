"""A sheet of a dataset's images as the network gets them."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from cilbench.data.feed import Feed
from cilbench.data.store import Store
from cilbench.files import replacing
from cilbench.protocols.protocol import Protocol

_CLASSES, _TEST, _TRAINING = 20, 3, 7
_TILE, _GAP, _NAME = 96, 4, 150


def save_preview(store: Store, class_names: list[str], protocol: Protocol, path: Path) -> None:
    """A row for each of up to 20 classes: test images, then augmented training images."""
    train, test = (
        Feed(images, range(len(class_names)), protocol, torch.device("cpu")) for images in (store.train, store.test)
    )
    labels = np.unique(np.linspace(0, len(class_names) - 1, _CLASSES).round().astype(int))
    step, (mean, std) = _TILE + _GAP, torch.tensor([protocol.mean, protocol.std]).view(2, 3, 1, 1)
    sheet = Image.new("RGB", (_NAME + (_TEST + _TRAINING) * step, 20 + len(labels) * step), "lightgrey")
    pen = ImageDraw.Draw(sheet)
    for column, title in ((0, "test"), (_TEST, f"training, with {protocol.augment} augmentation")):
        pen.text((_NAME + column * step, 4), title, "black")
    for line, label in enumerate(labels):
        pen.text((4, 20 + line * step + _TILE // 2), class_names[label][:26], "black")
        plain = torch.cat(list(test.plain(np.resize(test.rows_of(label, label + 1), _TEST))))
        batch = next(train.augmented(np.resize(train.rows_of(label, label + 1), _TRAINING), _TRAINING, [label]))
        tiles = (255 * (torch.cat([plain, batch.images]) * std + mean)).round().clamp(0, 255).byte()
        for column, tile in enumerate(tiles.permute(0, 2, 3, 1).numpy()):
            sampling = Image.Resampling.NEAREST if len(tile) < _TILE else Image.Resampling.BICUBIC
            sheet.paste(
                Image.fromarray(tile).resize((_TILE, _TILE), sampling), (_NAME + column * step, 20 + line * step)
            )
    with replacing(path) as file:
        sheet.save(file, "PNG")
