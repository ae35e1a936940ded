"""The code of a class that is given as an object, from a notebook or a script, and so has no file to be hashed.

It is the source of its functions, and whatever they name: the author's other functions and classes in the same way, and
values by their content. Where that cannot be told, the class gets a version that nothing else has.
"""

import ast
import dataclasses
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
from cilbench.methods import Method
from cilbench.reuse.code import imported_names, outline
from cilbench.reuse.outside import is_library_name, is_library_path

_NOT_CODE = {"_abc_impl", "__annotate_func__", "__annotate__"}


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
        if isinstance(value, ModuleType | FunctionType | type):
            return self._code(value)
        wrapped = inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None
        return wrapped and [type(value), wrapped]  # a decorator's object, such as a cache

    def _code(self, value: ModuleType | FunctionType | type) -> list[object]:
        if isinstance(value, FunctionType):  # its own names may be those of a function that it wraps
            module, name = value.__globals__.get("__name__", ""), value.__code__.co_qualname
        else:
            module, name = (value.__module__, value.__qualname__) if isinstance(value, type) else (value.__name__, "")
        if id(value) in self._seen:
            return [name]
        self._seen[id(value)] = value
        if _is_library(module):
            self.libraries.add(module)
            is_authors_inside = isinstance(value, FunctionType) and not _is_library(value.__module__)
            return [module, name, _enclosed(value) if isinstance(value, FunctionType) and is_authors_inside else None]
        if isinstance(value, FunctionType):
            return self._function(value)
        return [name, getattr(value, "__bases__", ()), _members(value)]

    def _function(self, function: FunctionType) -> list[object]:
        source = _source(function)
        self.sources.append(source)
        tree = ast.parse(source)
        for module in imported_names(tree, ""):
            if not is_library_name(module):
                raise Unreadable(f"{function.__qualname__} imports {module} inside itself")
            self.libraries.add(module)
        scope = function.__globals__ | _enclosed(function)
        local = {name for code in _nested(function.__code__) for name in code.co_varnames}
        local -= {name for code in _nested(function.__code__) for name in code.co_names}
        named = sorted(({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - local) & scope.keys())
        return [outline(source), function.__defaults__, function.__kwdefaults__, {name: scope[name] for name in named}]


def _enclosed(function: FunctionType) -> dict[str, object]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return module != "__main__" and (is_library_name(module or "") or bool(file and is_library_path(Path(file))))


def _members(owner: ModuleType | type) -> dict[str, object]:
    members = {name: value for name, value in sorted(vars(owner).items()) if name not in _NOT_CODE}
    code = FunctionType | staticmethod | classmethod | property
    functions = {name: value for name, value in members.items() if isinstance(value, code)}
    if not isinstance(owner, type):
        return {name: value for name, value in members.items() if not name.startswith("__")}
    if issubclass(owner, BaseModel):  # its fields are settings, which the key holds
        private = {name: (each.default, each.default_factory) for name, each in owner.__private_attributes__.items()}
        return functions | private | {name: members.get(name) for name in sorted(owner.__class_vars__)}
    values = {name: value for name, value in members.items() if not name.startswith("__")}
    if issubclass(owner, Method):
        values = {name: value for name, value in values.items() if name not in ("title", "tunable")}
    if dataclasses.is_dataclass(owner):
        values |= {
            each.name: each.default_factory for each in dataclasses.fields(owner) if callable(each.default_factory)
        }
        values["fields"] = [each.name for each in dataclasses.fields(owner)]
    if dataclasses.is_dataclass(owner) or issubclass(owner, tuple):  # Python has written some of their functions
        functions = {name: value for name, value in functions.items() if not _is_generated(value)}
    return values | functions


def _is_generated(member: object) -> bool:
    code = getattr(inspect.unwrap(getattr(member, "__func__", member)), "__code__", None)  # type: ignore[arg-type]
    return code is not None and code.co_filename == "<string>"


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
