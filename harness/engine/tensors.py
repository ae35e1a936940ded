"""Tensors on disk, and hashes of their content."""

import errno
import hashlib
import logging
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from cilbench.files import replacing
from cilbench.protocols.values import digest

log = logging.getLogger(__name__)


def tensor_digest(tensor: torch.Tensor) -> str:
    values = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype}{tuple(tensor.shape)}{hashlib.sha256(values.data).hexdigest()}"


def state_digest(module: torch.nn.Module, of_tensor: Callable[[torch.Tensor], str] = tensor_digest) -> str:
    return digest({name: of_tensor(tensor) for name, tensor in module.state_dict(keep_vars=True).items()})


def save_tensors(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # how PyTorch's writer reports a full disk
            raise OSError(f"cannot write {path}: {error.__context__ or error}") from error


def load_tensors(path: Path) -> dict[str, Any] | None:
    """What `save_tensors` wrote, on the CPU. A damaged file is named and counts as absent; other errors are raised."""
    if not path.is_file():
        return None
    if (problem := damage(path)) is None:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, pickle.UnpicklingError) as error:
            # PyTorch reads some fields of the archive that Python does not check.
            if isinstance(error, RuntimeError) and not re.search("PytorchStreamReader|inline_container", str(error)):
                raise
            problem = str(error)
    log.warning("%s is damaged and was not used (%s)", path, problem.partition("\n")[0][:120])
    return None


def damage(path: Path) -> str | None:
    """What is wrong with the file's content. torch.load does not check the checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() and "a checksum is wrong"
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: a seek to a wrong offset
            raise
        return str(error)
