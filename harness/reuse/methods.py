"""Finds a method and fixes its code, so that every run of a command is of what was there when the command began."""

import inspect
import logging
import traceback
from functools import cached_property
from importlib.metadata import entry_points
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4

from cilbench.methods import Method
from cilbench.methods.core.registry import MethodType, built_in, built_in_modules, register, registered
from cilbench.protocols.errors import UsageError, unknown
from cilbench.protocols.values import digest
from cilbench.reuse.code import check_unchanged, imports, outline, run_digest
from cilbench.reuse.commits import commit_of, our_commit
from cilbench.reuse.notebook import ClassInMemory, Unreadable
from cilbench.reuse.outside import PREFIX, OutsideCode, is_library_name, is_library_path
from cilbench.sources import OUR_FILES, SourceFile

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "cilbench.methods"
IN_MEMORY = "memory"


class FixedMethod:
    def __init__(
        self,
        kind: MethodType,
        entry: str | None = None,
        files: tuple[SourceFile, ...] = (),
        in_memory: ClassInMemory | None = None,
    ) -> None:
        """`entry` is `module:Class` among `files`, `IN_MEMORY`, or None for a built-in method."""
        self.kind, self.entry, self.files = kind, entry, files
        self._modules = [base.__module__ for base in kind.__mro__] + [name for file in files for name in imports(file)]
        self._own: object
        if entry == IN_MEMORY:
            self._own = in_memory.digest if in_memory else uuid4().hex
            self._modules += in_memory.libraries if in_memory else ()
        else:
            self._own = files_digest(entry or "", files)
        texts = in_memory.sources if in_memory else [file.content.decode("latin-1") for file in files]
        self.own_text = "\n".join(texts)
        check_unchanged(self._modules)
        own_commit = commit_of([file.path for file in files]) if files else None
        self.commits = {name: each for name, each in (("cilbench", our_commit()), ("method", own_commit)) if each}

    @cached_property
    def code(self) -> str:
        """The hash of all the code that computes its results."""
        return digest(run_digest(self._modules), self._own)[:12]


def method_names() -> list[str]:
    return list(dict.fromkeys([*built_in_modules(), *sorted(entry_points(group=ENTRY_POINT_GROUP).names), *_given()]))


def fix_method(reference: str) -> FixedMethod:
    """The method called `reference`, or the one at `path/to/file.py:Class`."""
    path, _, class_name = reference.rpartition(":")
    if path.endswith(".py"):
        module, imported, files = read_file(Path(path).expanduser(), "method")
        return FixedMethod(_class_in(imported, class_name, path), f"{module}:{class_name}", files)
    if reference.endswith(".py"):
        raise UsageError(f"name the class too, as in {reference}:MyMethod")
    if reference.lower() in built_in_modules():
        return FixedMethod(built_in(reference.lower()))
    given = _given().get(reference)
    for point in entry_points(group=ENTRY_POINT_GROUP, name=reference):
        if given is None or point.value == f"{given.__module__}:{given.__qualname__}":
            kind = _class_in(_read(code := OutsideCode(), point.module, None, point.value), point.attr, point.module)
            return FixedMethod(register(reference)(kind), f"{point.module}:{point.attr}", tuple(code.files.values()))
    if given is None:
        raise unknown("method", reference, method_names())
    try:
        return FixedMethod(given, IN_MEMORY, in_memory=ClassInMemory(given))
    except Unreadable as reason:
        log.warning("%s counts as a new version each time, since %s; as file.py:Class it would not", reference, reason)
        return FixedMethod(given, IN_MEMORY)


def load_method(name: str, entry: str | None, files: tuple[SourceFile, ...]) -> MethodType:
    """The class of a method that was fixed earlier, perhaps by another process."""
    if entry is None:
        return built_in(name)
    if entry == IN_MEMORY:
        if name not in _given():
            raise UsageError(f"{name} came from a notebook or a script: define it again under @register('{name}')")
        return _given()[name]
    module, _, class_name = entry.partition(":")
    kind = _class_in(OutsideCode(files).load(module), class_name, entry)
    kind.name = name
    return kind


def is_already_here(reference: str) -> bool:
    """Whether finding it imports nothing from outside."""
    return ".py:" not in reference and (reference.lower() in built_in_modules() or reference in _given())


def reference_to(method: MethodType) -> str:
    """A name under which `fix_method` finds a class that is already imported."""
    name = _checked(method, repr(method)).name
    return register(name)(method).name


def explained(error: BaseException) -> str:
    """The error in one line, with the last place in the user's own code that it came through."""
    ours = {str(file.path) for file in OUR_FILES.values()}
    paths_and_lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    own = [
        f" ({path}, line {line})"
        for path, line in paths_and_lines
        if path not in ours and not path.startswith("<frozen") and not is_library_path(Path(path))
    ]
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}{own[-1] if own else ''}"


def _given() -> dict[str, MethodType]:
    """The classes that this process has registered itself."""
    return {name: kind for name, kind in registered.items() if not kind.__module__.startswith((PREFIX, "cilbench."))}


def files_digest(entry: str, files: tuple[SourceFile, ...]) -> str:
    module, _, name = entry.partition(":")  # renaming its file changes nothing
    return digest(name, {file.module * (file.module != module): outline(file.content) for file in files})


def read_file(path: Path, kind: str) -> tuple[str, ModuleType, tuple[SourceFile, ...]]:
    """A user's file: its module's name, the module, and all the files of theirs that it imports."""
    if not path.is_file():
        raise UsageError(f"no such {kind} file: {path}")
    file = path.resolve()
    module = file.stem.replace(".", "_").replace(":", "_")
    module += "_" * (is_library_name(module) or module == "__init__")
    code = OutsideCode([SourceFile(module, file, file.read_bytes())])
    return module, _read(code, module, file.parent, str(path)), tuple(code.files.values())


def _read(code: OutsideCode, module: str, folder: Path | None, origin: str) -> ModuleType:
    try:
        return code.read(module, folder)
    except Exception as error:
        raise UsageError(f"cannot import {origin}: {explained(error)}") from error


def _class_in(module: ModuleType, class_name: str, origin: str) -> MethodType:
    try:
        return _checked(attrgetter(class_name)(module), f"{origin}:{class_name}")
    except AttributeError:
        classes = [name for name, value in vars(module).items() if inspect.isclass(value) and issubclass(value, Method)]
        raise unknown(f"class in {origin}:", class_name, classes) from None


def _checked(candidate: Any, origin: str) -> MethodType:
    if not (inspect.isclass(candidate) and issubclass(candidate, Method)):
        raise UsageError(f"{origin} is not a subclass of cilbench.methods.Method")
    if inspect.isabstract(candidate):
        raise UsageError(f"{origin} must define {' and '.join(sorted(candidate.__abstractmethods__))}")
    return candidate
