"""The hash of the code that computes a result.

The rule: take the method's files and the modules that do a run, follow their import statements through cilbench, and
hash all those files without their comments, layout and titles.
"""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import resolve_name

from cilbench.protocols.errors import UsageError
from cilbench.protocols.values import digest
from cilbench.sources import OUR_FILES, SourceFile

_DO_A_RUN = ("cilbench.data.", "cilbench.engine.", "cilbench.reuse.", "cilbench.launch.one_run")
_NOT_FOLLOWED = ("cilbench", "cilbench.methods.parts.recipes")
"""The front door, and a file of default settings: the key holds those as values."""


def run_digest(modules: Iterable[str]) -> str:
    """The hash of all our code that runs when a method from these modules does."""
    return our_digest(*modules, *_run_modules())


def our_digest(*modules: str) -> str:
    """The hash of those of the modules that are ours, and of all ours that they import."""
    return digest({file.module: outline(file.content) for file in _with_imports(modules)})


def check_unchanged(modules: Iterable[str]) -> None:
    """Python may have imported either version of a file that has been edited, so neither can be vouched for."""
    for file in _with_imports([*modules, *_run_modules()]):
        if file.has_changed():
            raise UsageError(f"{file.path} has changed since cilbench was imported: restart Python")


def _run_modules() -> list[str]:
    return [name for name in OUR_FILES if name.startswith(_DO_A_RUN)]


def _with_imports(modules: Iterable[str]) -> Iterable[SourceFile]:
    found: dict[str, SourceFile] = {}
    pending = list(modules)
    while pending:
        name = pending.pop()
        if name in OUR_FILES and name not in found and name not in _NOT_FOLLOWED:
            found[name] = OUR_FILES[name]
            pending += imports(found[name])
    return found.values()


@cache
def outline(source: bytes | str) -> str:
    """What is left of code without its comments, docstrings, layout and descriptions."""
    return repr(_outline(ast.parse(source)))


def _outline(node: object) -> object:
    """Like `ast.dump`, without the empty fields that differ between Python versions."""
    if isinstance(node, list):
        return [_outline(item) for item in node if not _does_nothing(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.ClassDef) and node.bases:
        fields["body"] = [line for line in node.body if not _describes(line)]
    outlined = ((name, _outline(value)) for name, value in fields.items())
    return type(node).__name__, [(name, value) for name, value in outlined if value not in (None, [])]


def _does_nothing(line: object) -> bool:
    return isinstance(line, ast.Pass) or (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))


def _describes(line: ast.stmt) -> bool:
    """A method's `title = "..."` or `tunable = {...}`, which no run reads."""
    match line:
        case (
            ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.AnnAssign(target=ast.Name(id=name), value=value)
        ):
            is_text = isinstance(value, ast.Constant) and isinstance(value.value, str)
            return (name == "title" and is_text) or (name == "tunable" and "Range(" in ast.unparse(line))
    return False


@cache
def imports(file: SourceFile) -> tuple[str, ...]:
    """Every name that may be a module that the file imports, inside its functions too."""
    return tuple(imported_names(ast.parse(file.content), file.package))


def imported_names(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom() if package or not node.level:
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
            case ast.Call(args=[ast.Constant(value=str(name))]) if ast.unparse(node.func).endswith("import_module"):
                yield name
            case ast.Call(args=[ast.Constant(value=str(name)), anchor]) if ast.unparse(node.func).endswith(
                "import_module"
            ):
                if start := anchor.value if isinstance(anchor, ast.Constant) else package:
                    yield resolve_name(name, str(start))
