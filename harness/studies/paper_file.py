"""A paper's file: what it may say, and where in it a mistake lies."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from cilbench.planning.options import Assignments, Experiment, Names, declared_options, listed, relative_to
from cilbench.protocols.errors import UsageError, first_problem, unknown

COMMAND_WIDE = [name for name, option in declared_options().items() if option.section == "Where"] + ["force"]
"""Options that hold for all of a paper's runs."""
_ROW_OPTIONS = ("epc", "memory_total", "budget_mb", "set", "precision")


class _WithOptions(BaseModel):
    """Its other keys are options of `run`."""

    model_config = ConfigDict(extra="allow", frozen=True)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Row(_WithOptions):
    method: str
    title: str | None = None


def _rows(given: Any) -> Any:
    return [{"method": row} if isinstance(row, str) else row for row in given] if isinstance(given, list) else given


class Part(_WithOptions):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,60}$")
    caption: str = ""
    label: str = Field(default="", pattern=r"^[A-Za-z0-9:._+-]*$")
    rows: Annotated[list[Row], BeforeValidator(_rows)] = []
    rename: dict[str, str] = {}
    study: Literal["epc", "budget", "stability", "ablation"] | None = None
    mb: Annotated[list[float], BeforeValidator(listed)] = []
    match: str | None = None
    vary: Assignments = {}


class TablePart(Part):
    columns: Names = []
    versus: str | None = None
    published: bool = False
    quoted: Path | None = None
    rank_quoted: bool = False


class FigurePart(Part):
    kind: str = "curve"


@dataclass(frozen=True)
class Place:
    """A block of the file."""

    path: Path
    block: str
    lines: list[tuple[int, str]]

    @contextmanager
    def named(self) -> Iterator[None]:
        """Puts the place before any mistake, at the line that holds what the message is about."""
        try:
            yield
        except (UsageError, ValidationError) as error:
            message = first_problem(error) if isinstance(error, ValidationError) else str(error)
            message = re.sub(r"(?<![\w-])--([a-z][a-z-]*)", lambda flag: flag[1].replace("-", "_"), message)
            key = re.findall(r"^[\w.]+", message)  # as in "epc = 0: ..."
            quoted = re.findall(r"'([^']+)'", message)[:1]
            patterns = [rf"(?<![\w-]){re.escape(word)}\s*=" for word in key]
            patterns += [rf"(?<![\w-]){re.escape(word)}(?![\w-])" for word in quoted + key]
            about = [number for word in patterns for number, text in self.lines if re.search(word, text)]
            line = (about or [number for number, _ in self.lines] or [1])[0]
            raise UsageError(f"{self.path}, line {line}{self.block and f', {self.block}'}: {message}") from None


@dataclass(frozen=True)
class PaperFile:
    name: str
    title: str
    options: dict[str, Any]
    top: Place
    parts: list[tuple[TablePart | FigurePart, Place]]

    @classmethod
    def read(cls, given: str) -> Self:
        """A file, or the name of one that ships with cilbench."""
        path = shipped_papers().get(given) or Path(given).expanduser()
        if not path.is_file() and not path.suffix:
            raise unknown("paper", given, shipped_papers())
        try:
            text = path.read_text("utf-8-sig")
            values = tomllib.loads(text)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read the paper {path}: {error}") from None
        top, parts = _place(path, text, "", 0), list[tuple[TablePart | FigurePart, Place]]()
        for kind, model in (("table", TablePart), ("figure", FigurePart)):
            with top.named():
                blocks = values.pop(kind, [])
                if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
                    raise UsageError(f"{kind}: write [[{kind}]], with two brackets, above each")
            for number, block in enumerate(blocks, start=1):
                with (place := _place(path, text, kind, number)).named():
                    parts.append((part := _part(model, block, path), place))
                    if [other.name.lower() for other, _ in parts].count(part.name.lower()) > 1 or part.name == "paper":
                        raise UsageError(f"the name '{part.name}' is taken")
        with top.named():
            title, options = values.pop("title", path.stem), relative_to(path, values)
            _check_keys(options, [*Experiment.model_fields, "title", "table", "figure"])
            if not parts:
                raise UsageError("it has no [[table]] and no [[figure]]")
        return cls(path.stem, str(title), options, top, parts)


def shipped_papers() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("cilbench.studies")), "papers").glob("*.toml"))}


def _part(model: type[TablePart] | type[FigurePart], block: dict[str, Any], path: Path) -> TablePart | FigurePart:
    block = relative_to(path, block)
    for name in block.keys() & set(COMMAND_WIDE):
        raise UsageError(f"'{name}' holds for the whole paper: put it at the top of the file")
    _check_keys(block, [*model.model_fields, *Experiment.model_fields])
    if isinstance(block.get("quoted"), str):
        block["quoted"] = path.parent / Path(block["quoted"]).expanduser()
    part = model.model_validate(block)
    needs = {"mb": "budget", "match": "budget", "vary": "ablation"}
    for name in part.model_fields_set & needs.keys():
        if part.study != needs[name]:
            raise UsageError(f"'{name}' needs study = \"{needs[name]}\"")
    for name in part.model_fields_set & {"rows", "columns", "versus", "published", "quoted"} if part.study else ():
        raise UsageError(f"'{name}' has no place beside study, which sets its own rows and columns")
    if part.rows and "methods" in block:
        raise UsageError("'rows' and methods each give the rows: keep one")
    for row in part.rows:
        _check_keys(row.options, [*Row.model_fields, *_ROW_OPTIONS])
    rows = [
        row.model_copy(update={"method": relative_to(path, {"methods": [row.method]})["methods"][0]})
        for row in part.rows
    ]
    match = part.match and relative_to(path, {"methods": [part.match]})["methods"][0]
    return part.model_copy(update={"rows": rows, "match": match})


def _check_keys(given: dict[str, Any], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise unknown("key", name, known)


def _place(path: Path, text: str, kind: str, number: int) -> Place:
    """The lines of the nth block of a kind, or without a kind of the top of the file."""
    lines, current, counts = [], ("", 0), {"table": 0, "figure": 0}
    for at, line in enumerate(text.split("\n"), start=1):
        if header := re.match(r"\s*\[\[\s*(table|figure)\s*]]", line):
            counts[header[1]] += 1
            current = header[1], counts[header[1]]
        if current == (kind, number) and not line.lstrip().startswith("#"):
            lines.append((at, line))
    return Place(path, kind and f"{kind} {number}", lines)
