"""Finds a method by name: ours, an installed package's, or a class in a file."""

import importlib
import inspect
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from cilbench.methods.interface import Method
from cilbench.protocols.errors import UsageError, unknown
from cilbench.protocols.values import digest

MethodType = type[Method[Any]]
MethodT = TypeVar("MethodT", bound=MethodType)

ENTRY_POINT_GROUP = "cilbench.methods"
_BUILT_IN = {
    name: {"pass": "pass_"}.get(name, name.replace("-", "_"))
    for name in (
        *("create", "beef", "dsgd", "pshd", "fecam", "pass"),
        *("finetune", "replay", "lwf", "icarl", "wa", "der", "nme-cr", "joint"),
        *("foster", "memo", "simplecil", "ranpac", "acil"),
    )
}
"""The module of each, which is imported when the method is asked for."""
_registered: dict[str, MethodType] = {}


def register(name: str) -> Callable[[MethodT], MethodT]:
    """Give a method the name that users type."""

    def add(method: MethodT) -> MethodT:
        if name in _BUILT_IN and method.__module__ != f"{__package__}.{_BUILT_IN[name]}":
            raise UsageError(f"the name '{name}' belongs to a built-in method; give {method.__name__} another")
        method.name = name
        _registered[name] = method
        return method

    return add


def method_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names), *_registered]))


def find_method(reference: str) -> MethodType:
    """The method called `reference`, or the one at `path/to/file.py:Class`."""
    path, _, class_name = reference.rpartition(":")
    if path.endswith(".py"):
        return _from_file(Path(path).expanduser(), class_name)
    if reference.endswith(".py"):
        raise UsageError(f"name the class too, as in {reference}:MyMethod")
    if reference.lower() in _BUILT_IN:
        importlib.import_module(f"{__package__}.{_BUILT_IN[reference.lower()]}")
        return _registered[reference.lower()]
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=reference):
        return register(reference)(_checked(entry.load(), entry.value))
    if reference not in _registered:
        raise unknown("method", reference, method_names())
    return _registered[reference]


def reference_to(method: MethodType) -> str:
    """A name under which `find_method` finds a class that is already imported."""
    name = _checked(method, repr(method)).name
    return register(name)(method).name


def is_findable_elsewhere(reference: str) -> bool:
    """False for a class that only this process knows, such as one from a notebook."""
    return (
        ".py:" in reference
        or reference.lower() in _BUILT_IN
        or reference in entry_points(group=ENTRY_POINT_GROUP).names
    )


def _from_file(path: Path, class_name: str) -> MethodType:
    if not path.is_file():
        raise UsageError(f"no such method file: {path}")
    module = _import_file(path.resolve())
    if not hasattr(module, class_name):
        classes = [name for name, value in vars(module).items() if inspect.isclass(value) and issubclass(value, Method)]
        raise unknown(f"class in {path}:", class_name, classes)
    return _checked(getattr(module, class_name), f"{path}:{class_name}")


def _import_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    # Named by its content, so that a notebook which edits the file gets the new code.
    name = f"cilbench_method_{digest(path, source)[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for helpers beside the file; last, so that it shadows no library
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise UsageError(f"cannot import {path}: {type(error).__name__}: {error}") from error
    return sys.modules[name]


def _checked(candidate: Any, origin: str) -> MethodType:
    if not (inspect.isclass(candidate) and issubclass(candidate, Method)):
        raise UsageError(f"{origin} is not a subclass of cilbench.methods.Method")
    if inspect.isabstract(candidate):
        raise UsageError(f"{origin} must define {' and '.join(sorted(candidate.__abstractmethods__))}")
    return candidate
