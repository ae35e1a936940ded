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
from cilbench.engine.conditions import Conditions
from cilbench.engine.device import cpu_has_bf16
from cilbench.engine.evaluation import nearest_mean
from cilbench.engine.growth import build, grow
from cilbench.engine.tensors import load_tensors
from cilbench.launch.earlier_runs import rebuilding_command
from cilbench.methods import Method
from cilbench.protocols.errors import UsageError
from cilbench.records import folders
from cilbench.records.record import Record, read_record
from cilbench.reuse.backbones import FixedBackbone
from cilbench.reuse.methods import IN_MEMORY, FixedMethod, explained, fix_method, is_already_here, load_method
from cilbench.sources import files_under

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
        crop = central_crop(pixels, protocol) if protocol.crops_images else torch.tensor(pixels).permute(2, 0, 1)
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


def load(run: str | Path, trust_code: bool = False) -> Classifier:
    """The final model in a run's folder: on the CPU, in eval mode, and in the precision that it was scored in.

    On a processor that would have to emulate bf16, it is in float32.
    The model of an outside method needs that method's code, which runs only with `trust_code`.
    """
    folder = Path(run).expanduser()
    folder = folder.parent if folder.name in (folders.RECORD, folders.MODEL) else folder
    record = read_record(folder)
    if record is None:
        inside = next(folder.glob(f"**/{folders.MODEL}"), None)
        raise UsageError(f"{folder} is not a run's folder" + (f"; one is {inside.parent}" if inside else ""))
    if record.status != "finished":
        raise UsageError(f"{folder} holds no model yet: the run is {record.status}")
    stored = load_tensors(folder / folders.MODEL)
    if stored is None:
        raise UsageError(
            f"{folder} holds no usable {folders.MODEL}; this makes it again: {rebuilding_command(folder, record)}"
        )
    setup, network = record.setup, None
    if own := setup.protocol.own_backbone:
        _need_trust(trust_code, folder / folders.BACKBONE_CODE)
        network = FixedBackbone(own.entry, tuple(files_under(folder / folders.BACKBONE_CODE))).network()
    fixed = _method_of(record, folder, stored, trust_code)
    if record.format > 1 and fixed.code != setup.method.code:
        log.warning("the code has changed since this run (version %s, now %s)", setup.method.version, fixed.code[:6])
    conditions = Conditions(setup.seed, torch.device("cpu"), setup.precision if cpu_has_bf16() else "float32")
    with torch.random.fork_rng(devices=[]):
        config = fixed.kind.defaults_on(setup.protocol).overridden(setup.method.settings, setup.method.name)
        method = build(fixed.kind, config, setup.protocol, conditions, network=network)
        for task in setup.protocol.tasks:
            grow(method, task, conditions)
    method.load_state_dict(stored["method"])
    means = stored["means"] if setup.method.headline == "nme" else None
    return Classifier(method, record.class_names, means).eval()


def _method_of(record: Record, folder: Path, stored: dict[str, Any], trust_code: bool) -> FixedMethod:
    name, entry = record.setup.method.name, record.setup.method.entry
    # Format 1 kept no copy of the code, only its place.
    reference = str(stored["reference"]) if record.format == 1 else name
    if entry == IN_MEMORY:
        reference = load_method(name, entry, ()).name
    if entry in (None, IN_MEMORY) and is_already_here(reference):
        return fix_method(reference)
    _need_trust(trust_code, folder / folders.CODE if entry else reference)
    if entry is None:
        return fix_method(reference)
    files = tuple(files_under(folder / folders.CODE))
    try:
        return FixedMethod(load_method(name, entry, files), entry, files)
    except Exception as error:
        raise UsageError(f"cannot import the code in {folder / folders.CODE}: {explained(error)}") from error


def _need_trust(trust_code: bool, code: object) -> None:
    if not trust_code:
        raise UsageError(
            f"this model needs code from outside cilbench ({code}); if you trust that, pass --trust-code "
            "(in Python, trust_code=True)"
        )
