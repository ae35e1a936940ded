"""Imports an outside method from bytes that are read once.

Its modules get names of their own, so two methods may each have a `utils.py`, an edit reaches no run that was asked for
before it, and the caller's own modules are left alone.
"""

import builtins
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

from cilbench.reuse.code import imports
from cilbench.sources import SourceFile

PREFIX = "cilbench_outside_"

_LIBRARY_FOLDERS = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES = {"cilbench", "numpy", "pandas", "PIL", "pydantic", "scipy", "sklearn", "timm", "torch", "torchvision"}
"""Libraries wherever they are installed."""
_ADVICE = "import it at the top of the file, so that it counts as part of the code"
_numbers = count()


def is_library_name(module: str) -> bool:
    top = module.partition(".")[0]
    return top in _LIBRARIES or top in sys.stdlib_module_names


def is_library_path(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & {*path.parts}) or any(map(path.is_relative_to, _LIBRARY_FOLDERS))


class OutsideCode:
    def __init__(self, files: Iterable[SourceFile] = ()) -> None:
        self.files = {file.module: file for file in files}
        self._prefix = f"{PREFIX}{next(_numbers)}__"
        self._finder: _Finder | None = None
        self._libraries: set[str] = set()

    def load(self, module: str) -> ModuleType:
        """From the files at hand. What their code does to `sys.path` is undone."""
        search_path = sys.path.copy()
        try:
            imported = self._module(module)
            followed: set[str] = set()
            while self._finder and (waiting := self.files.keys() - followed):
                followed |= waiting
                for name in [name for each in waiting for name in imports(self.files[each])]:
                    self._file(name)  # it may be imported inside a function, long after this
            return imported
        finally:
            sys.path[:] = search_path

    def read(self, module: str, folder: Path | None) -> ModuleType:
        """Loads the module, and adds to the files all those of its author's that it imports."""
        self._finder = _Finder(folder, module.partition(".")[0])
        try:
            return self.load(module)
        finally:
            self._finder = None

    def _file(self, name: str) -> SourceFile | None:
        parent = name.rpartition(".")[0]
        can_be_found = name not in self.files and self._finder and (not parent or self._file(parent))
        if can_be_found and self._finder and (file := self._finder.find(name)):
            self.files[name] = file
        return self.files.get(name)

    def _module(self, name: str) -> ModuleType:
        parent, _, leaf = name.rpartition(".")
        package = self._module(parent) if parent else None
        if self._prefix + name in sys.modules:
            return sys.modules[self._prefix + name]
        file = self._file(name)
        if file is None:
            raise ModuleNotFoundError(f"No module named '{name}'", name=name)
        module = sys.modules[self._prefix + name] = ModuleType(self._prefix + name)
        module.__file__, module.__package__ = str(file.path), file.package and self._prefix + file.package
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        try:
            exec(compile(file.content, file.path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[module.__name__]
            raise
        if package:
            setattr(package, leaf, module)
        return module

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """What an `import` statement calls in these modules."""
        if level:
            name = importlib.util.resolve_name("." * level + name, globals["__package__"]).removeprefix(self._prefix)
        if not self._file(name):
            self._refuse_if_unread(name)
            library = builtins.__import__(name, fromlist=fromlist)
            return _Importlib(self._import_module) if library is importlib else library
        module = self._module(name)
        for item in getattr(module, "__all__", ()) if "*" in (fromlist or ()) else fromlist or ():
            if not hasattr(module, item) and self._file(f"{name}.{item}"):
                self._module(f"{name}.{item}")
        return module if fromlist else self._module(name.partition(".")[0])

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        name = importlib.util.resolve_name(name, package).removeprefix(self._prefix)
        if self._file(name):
            return self._module(name)
        self._refuse_if_unread(name)
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            error.msg += f"; if it is yours, {_ADVICE}"
            raise

    def _refuse_if_unread(self, name: str) -> None:
        """A file of the author's that turns up only now is not in the hash of the code."""
        top = name.partition(".")[0]
        if top not in self.files and not self._finder and top not in self._libraries:
            if _Finder(None, "").find(top):
                raise ImportError(f"'{name}' was not found when the command began: {_ADVICE}")
            self._libraries.add(top)


class _Importlib:
    """importlib, but for an `import_module` that finds the same modules as an `import` statement."""

    def __init__(self, import_module: Callable[..., ModuleType]) -> None:
        self.import_module = import_module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib, name)


class _Finder:
    """Finds an author's files as a script in `folder` would: all but libraries, and the package `own` even there."""

    def __init__(self, folder: Path | None, own: str) -> None:
        importlib.invalidate_caches()
        self.folder, self.own = folder, own
        self.usual_start = sys.path[0]
        self.package_folders: dict[str, list[str]] = {}

    def find(self, name: str) -> SourceFile | None:
        parent, _, leaf = name.rpartition(".")
        spec = PathFinder.find_spec(leaf, self.package_folders.get(parent, [])) if parent else self._top(name)
        if spec is None:
            return None
        self.package_folders[name] = list(spec.submodule_search_locations or ())
        path = _file_of(spec)
        return SourceFile(name, path, path.read_bytes() if spec.origin else b"") if path.suffix == ".py" else None

    def _top(self, name: str) -> ModuleSpec | None:
        if is_library_name(name) or name == "__main__" or name.startswith(PREFIX):
            return None
        # Folders that the author's code has put first stay first.
        start = sys.path.index(self.usual_start)
        folders = [*sys.path[:start], *([str(self.folder)] if self.folder else []), *sys.path[start:]]
        spec = PathFinder.find_spec(name, folders)
        if spec is None:
            with suppress(ValueError):  # a module that was made in memory
                spec = importlib.util.find_spec(name)  # editable installs have finders of their own
        if spec is None or not (spec.has_location or spec.submodule_search_locations):
            return None
        path = _file_of(spec)
        is_beside = self.folder == (path.parent if spec.submodule_search_locations is None else path.parent.parent)
        return spec if is_beside or name == self.own or not is_library_path(path) else None


def _file_of(spec: ModuleSpec) -> Path:
    """A folder without `__init__.py` counts as having an empty one."""
    return Path(spec.origin or Path(next(iter(spec.submodule_search_locations or ())), "__init__.py")).absolute()
