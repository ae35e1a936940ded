"""A benchmark harness for class-incremental learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import cilbench.sources  # noqa: F401  It reads our files now, before anything else is imported from them.
from cilbench.protocols.errors import Failure, UsageError

if TYPE_CHECKING:
    from cilbench.api import load, results, run

__all__ = ["Failure", "UsageError", "load", "results", "run"]


def __getattr__(name: str) -> Any:
    """The interface imports torch and pandas, so it is loaded on first use."""
    if name in __all__:
        return getattr(import_module("cilbench.api"), name)
    if name == "testing":
        return import_module("cilbench.testing")
    raise AttributeError(f"module 'cilbench' has no attribute '{name}'")
