"""Tensors on disk, and hashes of their content."""

import hashlib
import logging
import zipfile
from pathlib import Path
from typing import Any

import torch

from cilbench.files import replacing
from cilbench.protocols.values import digest

log = logging.getLogger(__name__)


def tensor_digest(tensor: torch.Tensor) -> str:
    values = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype}{tuple(tensor.shape)}{hashlib.sha256(values.data).hexdigest()}"


def state_digest(module: torch.nn.Module) -> str:
    return digest({name: tensor_digest(tensor) for name, tensor in module.state_dict().items()})


def save_tensors(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # how PyTorch's writer reports a full disk
            raise OSError(f"cannot write {path}: {error.__context__ or error}") from error


def load_tensors(path: Path, device: torch.device) -> dict[str, Any] | None:
    """What `save_tensors` wrote. A damaged file is named and counts as absent."""
    if not path.is_file():
        return None
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the checksums
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        return torch.load(path, map_location=device, weights_only=True)
    except Exception as error:
        log.warning("%s is damaged and was not used (%s)", path, str(error).partition("\n")[0][:120])
        return None
