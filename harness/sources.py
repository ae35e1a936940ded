"""Python files as they were at one moment. Ours are read when cilbench is imported, before anything can edit them."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class SourceFile:
    module: str
    path: Path
    content: bytes

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"

    @property
    def package(self) -> str:
        return self.module if self.is_package else self.module.rpartition(".")[0]

    @property
    def relative_path(self) -> Path:
        """Where a copy goes, below a folder that modules are imported from."""
        folder = Path(*self.module.split("."))
        return folder / "__init__.py" if self.is_package else folder.with_name(f"{folder.name}.py")

    def has_changed(self) -> bool:
        return (self.path.read_bytes() if self.path.is_file() else b"") != self.content


def files_under(folder: Path, *package: str) -> Iterator[SourceFile]:
    for path in folder.rglob("*.py"):
        parts = (*package, *path.relative_to(folder).with_suffix("").parts)
        if path.is_file() and not any(part.startswith(".") for part in parts):  # an editor's links and backups
            yield SourceFile(".".join(parts).removesuffix(".__init__"), path, path.read_bytes())


def _our_files() -> Iterator[SourceFile]:
    yield from files_under(Path(__file__).parent, "cilbench")
    for name in ("methods", "protocols"):  # in a clone they lie beside the rest, not inside it
        spec = find_spec(f"cilbench.{name}")
        if spec and spec.origin and (folder := Path(spec.origin).parent).parent != Path(__file__).parent:
            yield from files_under(folder, "cilbench", name)


OUR_FILES = {file.module: file for file in _our_files()}
