"""The code of a class that is given as an object, from a notebook or a script, and so has no file to be hashed.

It is the source of its functions, and whatever they name: the author's other functions and classes in the same way, and
values by their content. Where that cannot be told, the class gets a version that nothing else has.
"""

import ast
import hashlib
import inspect
import io
import pickle
import sys
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from pydantic import BaseModel

from cilbench.engine.tensors import tensor_digest
from cilbench.reuse.code import imported_names, outline
from cilbench.reuse.outside import is_library_name, is_library_path

_NOT_CODE = {"title", "tunable", "_abc_impl", "model_config"}


class Unreadable(Exception):
    """What the class does cannot be told from its text."""


class ClassInMemory(pickle.Pickler):
    """Pickle walks through the values, and `persistent_id` stands in for the code among them."""

    def __init__(self, method: type) -> None:
        super().__init__(stream := io.BytesIO(), protocol=5)
        self.fast = True  # no references back, which would tell equal strings from identical ones
        self.libraries: set[str] = set()
        """The modules that it uses and that are not the author's."""
        self.sources: list[str] = []
        self._seen: dict[int, object] = {}
        try:
            self.dump(method)
        except Unreadable:
            raise
        except Exception as error:
            raise Unreadable(f"it uses a value that cannot be compared ({error})") from None
        self.digest = hashlib.sha256(stream.getvalue()).hexdigest()

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return tensor_digest(value).encode()
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property | cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if not isinstance(value, ModuleType | FunctionType | type) and not inspect.isfunction(_wrapped(value)):
            return None
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        name = getattr(value, "__qualname__", module)
        if _is_library(module):
            self.libraries.add(module)
            return [module, name]
        if id(value) in self._seen:
            return [name]
        self._seen[id(value)] = value
        if isinstance(value, ModuleType | type):
            return [name, getattr(value, "__bases__", ()), _members(value)]
        return self._function(inspect.unwrap(value))

    def _function(self, function: FunctionType) -> list[object]:
        source = _source(function)
        self.sources.append(source)
        tree = ast.parse(source)
        for module in imported_names(tree, ""):
            if not is_library_name(module):
                raise Unreadable(f"{function.__qualname__} imports {module} inside itself")
            self.libraries.add(module)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
        local = {name for code in _nested(function.__code__) for name in code.co_varnames}
        local -= {name for code in _nested(function.__code__) for name in code.co_names}
        named = sorted(({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - local) & scope.keys())
        return [outline(source), function.__defaults__, function.__kwdefaults__, {name: scope[name] for name in named}]


def _wrapped(value: object) -> object:
    """The function behind a decorator's object, such as a cache."""
    return inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None


def _is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return module != "__main__" and (is_library_name(module or "") or bool(file and is_library_path(Path(file))))


def _members(owner: ModuleType | type) -> dict[str, object]:
    def counts(name: str, value: object) -> bool:
        is_special = name.startswith("__") or (isinstance(owner, type) and issubclass(owner, BaseModel))
        is_function = isinstance(value, FunctionType | staticmethod | classmethod | property)
        return name not in _NOT_CODE and (is_function or not is_special)

    return {name: value for name, value in sorted(vars(owner).items()) if counts(name, value)}


def _source(function: FunctionType) -> str:
    """Its text, if that is still the text that it was made from."""
    code = function.__code__
    try:
        source = textwrap.dedent(inspect.getsource(code))
        ast.parse(source)
        is_from_file = function.__globals__.get("__file__") == code.co_filename  # a notebook's cells are never edited
        if is_from_file and code not in _nested(compile(Path(code.co_filename).read_bytes(), "", "exec")):
            raise Unreadable(f"{code.co_filename} has changed since it was imported")
    except (OSError, SyntaxError):
        raise Unreadable(f"the source of {function.__qualname__} cannot be read") from None
    return source


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
