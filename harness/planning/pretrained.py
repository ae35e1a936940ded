"""`--backbone timm:NAME`: the model's own preprocessing, and its weights."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from cilbench.engine.tensors import load_tensors, save_tensors, state_digest
from cilbench.files import cache_folder, filling
from cilbench.methods.parts.backbones import BACKBONES, TIMM
from cilbench.planning.options import Experiment
from cilbench.protocols.datasets import LARGE_SIDE
from cilbench.protocols.errors import UsageError, unknown
from cilbench.protocols.protocol import Pretrained, Protocol


def for_timm(protocol: Protocol, weights: Path | None) -> Protocol:
    """Reads timm's own registry, and so needs no network."""
    if not find_spec("timm"):
        raise UsageError(f"--backbone {protocol.backbone} needs an extra: pip install timm")
    import timm

    if weights and not weights.expanduser().is_file():
        raise UsageError(f"no such weights file: {weights}")
    name = protocol.backbone.removeprefix(TIMM).removeprefix("timm/")
    name = timm.models.get_deprecated_models().get(name) or name
    try:
        facts: Any = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        problem = str(unknown("timm model", name, timm.list_models(pretrained=True)))
        raise UsageError(problem.partition("; choose from")[0]) from None
    side = facts.input_size[-1]
    if protocol.resized and not protocol.has_small_images and protocol.side != side:
        raise UsageError(f"--side {protocol.side}: {protocol.backbone} takes {side} px, or small images of up to 64")
    interpolation = "bilinear" if facts.interpolation == "bilinear" else "bicubic"
    changes = {
        # With its tag, because the weights behind a bare name change between releases of timm.
        "backbone": TIMM + ".".join(filter(None, [name.partition(".")[0], facts.tag])),
        "side": protocol.side if protocol.side < LARGE_SIDE else side,
        "mean": facts.mean,
        "std": facts.std,
        "pretrained": Pretrained.model_validate(
            {"input_side": side, "interpolation": interpolation, "test_crop": facts.crop_pct}
        ),
    }
    return Protocol.model_validate(dict(protocol) | changes)


def as_in_pilot(protocol: Protocol, experiment: Experiment) -> Protocol:
    """Pixels from 0 to 1, only a crop and a flip in training, and a bicubic test crop."""
    assert protocol.pretrained
    is_whole = experiment.preprocess == "pilot-uncropped" and protocol.has_small_images
    own = {"preprocess": experiment.preprocess, "interpolation": "bicubic", "test_crop": 1 if is_whole else 224 / 256}
    changes = {"mean": (0.0,) * 3, "std": (1.0,) * 3, "augment": experiment.augment or "basic"}
    return protocol.model_copy(
        update=changes | {"pretrained": Pretrained.model_validate(dict(protocol.pretrained) | own)}
    )


def unknown_backbone(name: str) -> UsageError:
    if not find_spec("timm"):
        return UsageError(f"{unknown('backbone', name, BACKBONES)} (timm:{name} would be timm's, if it has one)")
    import timm

    if timm.is_model(name):
        return UsageError(f"unknown backbone '{name}'; did you mean 'timm:{name}', which is pre-trained?")
    return unknown("backbone", name, BACKBONES)


def fetch_weights(backbone: str, file: Path | None) -> Path:
    """The weights in the cache, where every worker finds them, in a file named by their hash."""
    import timm

    def loaded(seed: int) -> torch.nn.Module:
        overlay: dict[str, Any] = {"file": str(file.expanduser())} if file else {}
        if file and file.suffix.lower() != ".npz":  # older timm would read any file as Google's arrays
            overlay["custom_load"] = False
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return timm.create_model(backbone.removeprefix(TIMM), True, pretrained_cfg_overlay=overlay, num_classes=0)

    try:
        model = loaded(seed=0)
        content = state_digest(model)
        # Without a classifier timm ignores missing weights; those that stayed random differ under another seed.
        if file and content != state_digest(loaded(seed=1)):
            raise ValueError("it lacks some of that model's weights")
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise UsageError(f"cannot load the weights of {backbone} from {file or 'the hub'}: {cause}") from None
    path = cache_folder("weights") / f"{content[:16]}.pt"
    if load_tensors(path) is None:
        with filling(path):
            save_tensors(path, model.state_dict())
    return path
