"""What a user asks for. The command line, a TOML file and the Python API all fill this one model."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from cilbench.protocols.datasets import LARGE_SIDE, Augment
from cilbench.protocols.errors import UsageError, first_problem, unknown
from cilbench.protocols.limits import MAX_RUNS, check_limit
from cilbench.protocols.memory import Count
from cilbench.protocols.schedule import DEFAULT_SEED
from cilbench.protocols.values import Frozen, flatten
from cilbench.reporting.records import Compile, Precision

MEMORY_OPTIONS = ("epc", "memory_total", "budget_mb")


def listed(value: Any) -> list[Any]:
    """ "a,b", a single value or several, as a list without repeats."""
    if isinstance(value, str):
        value = [item.strip() for item in value.split(",") if item.strip()]
    items = list(value) if isinstance(value, Iterable) else [value]
    return list({str(item): item for item in items}.values())


def assignments(value: Any) -> Any:
    """["a.b=1"] or {"a": {"b": 1}}, as {"a.b": ...}."""
    if not isinstance(value, str | list | tuple):
        return flatten(value) if isinstance(value, Mapping) else value
    pairs = [str(item).partition("=") for item in ([value] if isinstance(value, str) else value)]
    for name, equals, _ in pairs:
        if not equals:
            raise UsageError(f"'{name}' has no value: write NAME=VALUE, as in create.beta=4")
    return {name.strip(): text.strip() for name, _, text in pairs}


Names = Annotated[list[str], BeforeValidator(listed)]
Assignments = Annotated[dict[str, Any], BeforeValidator(assignments)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Experiment(Frozen):
    methods: Annotated[Names, Field(min_length=1)]
    protocol: Annotated[Names, Field(min_length=1)]
    seeds: Annotated[list[Seed], BeforeValidator(listed), Field(min_length=1)] = [DEFAULT_SEED]
    order_seed: Seed | None = None
    data: Path | None = None
    validation: bool = False
    out: Path = Path("results")
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Precision | None = None
    compile: Compile = "off"
    epc: PositiveInt | None = None
    memory_total: PositiveInt | None = None
    budget_mb: PositiveFloat | None = None
    count: Count = "total"
    backbone: str | None = None
    weights: Path | None = None
    augment: Augment | None = None
    cache_side: Annotated[int, Field(ge=LARGE_SIDE)] | None = None
    epochs_scale: float = Field(default=1, gt=0, le=1000)
    set: Assignments = {}
    tuned: Names = []
    tracking_uri: str | None = Field(default=None, repr=False)
    jobs: int | None = Field(default=None, ge=1, le=MAX_RUNS)
    executor: Literal["local", "ray", "slurm"] = "local"
    slurm: Assignments = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(given := [flag(name) for name in MEMORY_OPTIONS if getattr(self, name)]) > 1:
            raise ValueError(f"{' and '.join(given)} each set the exemplar memory: give one")
        check_limit(len(self.methods) * len(self.protocol) * len(self.seeds), MAX_RUNS, "runs in one grid")
        return self

    @classmethod
    def of(cls, config: str | Path | None = None, **options: Any) -> Self:
        """From a TOML file, if any, with the options that are not None laid over it."""
        values = _read_config(Path(config).expanduser()) if config else {}
        options = {name: value for name, value in options.items() if value is not None}
        for name in {*values, *options} - cls.model_fields.keys():
            raise unknown("option", name, cls.model_fields)
        if any(name in options for name in MEMORY_OPTIONS):
            values = {name: value for name, value in values.items() if name not in MEMORY_OPTIONS}
        if "set" in options and "tuned" in values:  # a method whose settings are changed by hand is no longer as tuned
            touched = {setting.partition(".")[0] for setting in assignments(options["set"])}
            values["tuned"] = [name for name in listed(values["tuned"]) if name not in touched]
        for name in ("set", "slurm"):
            if isinstance(values.get(name), dict | list) and name in options:
                options[name] = assignments(values[name]) | assignments(options[name])
        try:
            return cls.model_validate(values | options)
        except ValidationError as error:
            name = str(next(iter(error.errors()[0]["loc"]), ""))
            raise UsageError(first_problem(error).replace(name, name and flag(name), 1)) from None

    def but(self, **changes: Any) -> Self:
        cleared = dict.fromkeys(MEMORY_OPTIONS) if any(name in changes for name in MEMORY_OPTIONS) else {}
        return self.of(**dict(self) | cleared | changes)

    @property
    def folder(self) -> Path:
        return self.out.expanduser().absolute()


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the config file {path}: {error}") from None
    values = {name.replace("-", "_"): value for name, value in values.items()}
    # Paths in a file are relative to the file.
    for name in ("data", "out", "weights"):
        if isinstance(values.get(name), str):
            values[name] = path.parent / Path(values[name]).expanduser()
    if "methods" in values:
        methods = map(str, listed(values["methods"]))
        values["methods"] = [str(path.parent / Path(name).expanduser()) if ".py:" in name else name for name in methods]
    return values
