"""Running out of memory, and what the user can do about it."""

import torch

from cilbench.methods import MethodConfig, Recipe, Stage, Train, Visit
from cilbench.records.record import Precision

_ALLOCATORS = ("DefaultCPUAllocator", "MPS backend out of memory")
"""They raise a plain RuntimeError."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(name in str(error) for name in _ALLOCATORS)


def remedy(method: str, config: MethodConfig, stage: Stage, precision: Precision) -> str:
    if isinstance(stage, Visit):
        return f"lower the setting of {method} that makes its batches {stage.batch_size} images large"
    if not isinstance(stage, Train):
        return "it holds the features of all its images at once, so use a machine with more or a narrower backbone"
    recipes = config.recipes()
    names = [name for name, recipe in recipes.items() if _is_from(stage.recipe, recipe)] or list(recipes)
    smaller = max(2, stage.recipe.batch_size // 2)
    settings = " ".join(
        f"--set {method}.{name}.batch_size={smaller}" for name in ([stage.name] if stage.name in recipes else names)
    )
    batch = f"lower its batch size{settings and f' ({settings})'}, which changes the recipe"
    halved = "pass --precision bf16, or " * (precision == "float32")
    return f"{halved}{batch}; --dry-run estimates each stage's memory"


def _is_from(used: Recipe, setting: Recipe) -> bool:
    """A method may adjust a setting's rate or batch size from task to task."""
    return dict(used.but(lr=setting.lr, batch_size=setting.batch_size)) == dict(setting)
