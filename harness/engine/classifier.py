"""A finished run's model, for use afterwards."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cilbench.data.crops import central_crop
from cilbench.data.decode import decode
from cilbench.data.feed import normalised
from cilbench.engine.code_digest import method_digest
from cilbench.engine.evaluation import nearest_mean
from cilbench.engine.growth import build, grow
from cilbench.engine.run import MODEL_FILE
from cilbench.engine.tensors import load_tensors
from cilbench.methods import Method
from cilbench.methods.registry import find_method
from cilbench.protocols.errors import UsageError
from cilbench.reporting.records import RECORD_FILE, read_record

log = logging.getLogger(__name__)

Picture = str | Path | Image.Image | np.ndarray
_IMAGES_AT_ONCE = 32


class Classifier(nn.Module):
    """Maps preprocessed images to a score for each of `class_names`, by the method's headline classifier."""

    def __init__(self, method: Method[Any], class_names: Sequence[str], class_means: Tensor | None) -> None:
        super().__init__()
        self.method, self.class_names = method, list(class_names)
        self.class_means = None if class_means is None else nn.Buffer(class_means)

    def forward(self, images: Tensor) -> Tensor:
        if self.class_means is None:
            return self.method(images)
        return nearest_mean(self.method.features(images), self.class_means)

    def preprocess(self, image: Picture) -> Tensor:
        """A path, a Pillow image or H x W x 3 bytes, treated as the run treated its test images."""
        protocol = self.method.protocol
        square = protocol.side if protocol.has_small_images else None
        pixels = decode(Path(image) if isinstance(image, str) else image, square, protocol.cache_side)
        crop = torch.tensor(pixels).permute(2, 0, 1) if square else central_crop(pixels, protocol)
        return normalised(crop[None], protocol)[0]

    @torch.no_grad()
    def predict(self, images: Sequence[Picture], top: int = 1) -> list[list[tuple[str, float]]]:
        """For each image its best classes with their scores, best first."""
        device, found = next(self.parameters()).device, []
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            batch = torch.stack([self.preprocess(image) for image in images[start : start + _IMAGES_AT_ONCE]])
            best = self(batch.to(device, memory_format=torch.channels_last)).topk(min(top, len(self.class_names)))
            for labels, scores in zip(best.indices.tolist(), best.values.tolist(), strict=True):
                found.append([(self.class_names[label], score) for label, score in zip(labels, scores, strict=True)])
        return found


def load(run: str | Path) -> Classifier:
    """The final model in a run's folder: on the CPU, in eval mode, and in the precision that it was scored in."""
    folder, cpu = Path(run).expanduser(), torch.device("cpu")
    folder = folder.parent if folder.name in (RECORD_FILE, MODEL_FILE) else folder
    record = read_record(folder)
    if record is None:
        inside = next(folder.glob(f"**/{MODEL_FILE}"), None)
        raise UsageError(f"{folder} is not a run's folder" + (f"; one is {inside.parent}" if inside else ""))
    stored = load_tensors(folder / MODEL_FILE, cpu) if record.status == "finished" else None
    if stored is None:
        raise UsageError(f"{folder} holds no usable {MODEL_FILE} (the run is {record.status})")
    setup, kind = record.setup, find_method(stored["reference"])
    if method_digest(kind) != setup.method.code:
        log.warning("the code of %s has changed since this run", kind.name)
    with torch.random.fork_rng(devices=[]):
        config = kind.defaults_on(setup.protocol).overridden(setup.method.settings, kind.name)
        method = build(kind, config, setup.protocol, cpu, setup.seed)
        for task in setup.protocol.tasks:
            grow(method, task, cpu, setup.precision, setup.seed)
    method.load_state_dict(stored["method"])
    means = stored["means"] if setup.method.headline == "nme" else None
    return Classifier(method, record.class_names, means).eval()
