"""Methods by the names that users type. Each module beside `core/` is a built-in method."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

from cilbench.methods.core.interface import Method
from cilbench.protocols.errors import UsageError

MethodType = type[Method[Any]]

_PACKAGE = "cilbench.methods"
registered: dict[str, MethodType] = {}


def register[MethodT: MethodType](name: str) -> Callable[[MethodT], MethodT]:
    """Give a method the name that users type."""

    def add(method: MethodT) -> MethodT:
        if built_in_modules().get(name, method.__module__) != method.__module__:
            raise UsageError(f"the name '{name}' belongs to a built-in method; give {method.__name__} another")
        method.name = name
        registered[name] = method
        return method

    return add


@cache
def built_in_modules() -> dict[str, str]:
    """By the method's name: `nme-cr` is in nme_cr.py, and `pass` in pass_.py."""
    found = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)
    return {each.name.rstrip("_").replace("_", "-"): f"{_PACKAGE}.{each.name}" for each in found if not each.ispkg}


def built_in(name: str) -> MethodType:
    importlib.import_module(built_in_modules()[name])
    return registered[name]
