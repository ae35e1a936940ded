"""A hash of the code that a class runs, so that results are never reused across a change to it."""

import ast
import inspect
import sys
import sysconfig
from abc import ABC
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType
from typing import Generic

from torch import nn

from cilbench.protocols.values import digest

_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_INTERFACE = ("cilbench.methods", "cilbench.methods.registry")


def method_digest(method: type, outside_only: bool = False) -> str:
    """Covers the modules that define the class and its bases, and those of their own that they import."""
    classes = [base for base in method.__mro__ if base not in (*nn.Module.__mro__, ABC, Generic)]
    modules = {base.__module__ for base in classes}
    in_files = {name for name in modules if _file_of(name)}
    in_memory = [_bytecode(base) for base in classes if base.__module__ not in in_files]
    sources = _sources(in_files, own=tuple({name.split(".")[0] for name in in_files} - {"cilbench"}))
    is_built_in = all(name.startswith("cilbench.") for name in modules)
    return digest(
        None if outside_only and is_built_in else method.__qualname__,
        in_memory,
        sorted(text for name, text in sources.items() if not (outside_only and name.startswith("cilbench."))),
    )[:12]


def modules_digest(*names: str) -> str:
    return digest([_parsed(path, path.read_bytes())[0] for path in map(_file_of, names) if path])[:12]


def _sources(modules: set[str], own: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    pending, seen = list(modules), set(modules)
    while pending:
        name = pending.pop()
        path = _file_of(name)
        if path is None or name in _INTERFACE:
            continue
        is_library = "site-packages" in path.parts or any(map(path.is_relative_to, _LIBRARIES))
        is_ours = name.split(".")[0] == "cilbench"
        if name.startswith("cilbench.methods.") if is_ours else name.split(".")[0] in own or not is_library:
            found[name], tree = _parsed(path, path.read_bytes())
            imported = set(_imports(tree, name if path.stem == "__init__" else name.rpartition(".")[0])) - seen
            seen |= imported
            pending += imported
    return found


def _file_of(name: str) -> Path | None:
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:  # imported only inside a function
        spec = None if "." in name else PathFinder.find_spec(name)
        file = spec and spec.origin
    return Path(file) if file and file.endswith(".py") and Path(file).is_file() else None


@cache
def _parsed(path: Path, source: bytes) -> tuple[str, ast.Module]:
    """The source without its comments, docstrings and layout."""
    tree = ast.parse(source, path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [line for line in node.body if not isinstance(getattr(line, "value", None), ast.Constant)
                         or not isinstance(line, ast.Expr)]  # fmt: skip
    return repr(_outline(tree)), tree


def _outline(node: object) -> object:
    """Like `ast.dump`, without the empty fields that differ between Python versions."""
    if isinstance(node, ast.AST):
        fields = [(name, _outline(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, fields
    return [_outline(item) for item in node] if isinstance(node, list) else node


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _bytecode(value: object, seen: tuple[object, ...] = ()) -> object:
    """For a class from a notebook, which has no file: its functions, and the notebook's values that they name."""
    value = getattr(value, "__func__", None) or getattr(value, "fget", value)
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_names, [_bytecode(constant) for constant in value.co_consts]
    if isinstance(value, tuple | list | dict):
        return [_bytecode(item, seen) for item in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, int | float | str):
        return value
    if not (inspect.isfunction(value) or inspect.isclass(value)) or value in seen or _file_of(value.__module__):
        return None
    if inspect.isclass(value):
        members = {name: member for name, member in vars(value).items() if not name.startswith("_") or callable(member)}
        return _bytecode(members, (*seen, value))
    names = inspect.getclosurevars(value)
    return _bytecode([value.__code__, value.__defaults__, dict(names.globals), dict(names.nonlocals)], (*seen, value))
