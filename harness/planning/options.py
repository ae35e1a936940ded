"""What a user asks for. The command line, a TOML file and the Python API all fill this one model."""

import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, ValidationError, model_validator

from cilbench.protocols.augmentation import Augment
from cilbench.protocols.datasets import LARGE_SIDE
from cilbench.protocols.errors import UsageError, first_problem, unknown
from cilbench.protocols.limits import MAX_BUDGET_MB, MAX_RUNS, MAX_SIDE, check_limit
from cilbench.protocols.memory import Count
from cilbench.protocols.protocol import Preprocess
from cilbench.protocols.schedule import DEFAULT_SEED
from cilbench.protocols.values import Value, flatten
from cilbench.records.record import Compile, Precision

MEMORY_OPTIONS = ("epc", "memory_total", "budget_mb")
NATURAL = "natural"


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


PathText = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
Names = Annotated[list[str], BeforeValidator(listed)]
Assignments = Annotated[dict[str, Any], BeforeValidator(assignments)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Seeds = Annotated[list[Seed], BeforeValidator(listed), Field(min_length=1)]
Budget = Annotated[float, Field(gt=0, le=MAX_BUDGET_MB)]
Side = Annotated[int, Field(ge=4, le=MAX_SIDE)]
CacheSide = Annotated[int, Field(ge=LARGE_SIDE)]


@dataclass(frozen=True)
class Option:
    """How an option appears on the command line. One without a `metavar` is a flag."""

    section: str
    metavar: str
    help: str
    is_condition: bool = False
    """Whether it bears on every method's results, and so belongs in the command that repeats a run."""
    repeats: bool = False


_what, _memory, _training, _where = (partial(Option, name) for name in ("What to run", "Memory", "Training", "Where"))


class Experiment(Value):
    """Every option, declared here and nowhere else."""

    methods: Annotated[
        Names, Field(min_length=1), _what("A,B", "Names from `cilbench list`, or path/to/file.py:Class.")
    ]
    protocol: Annotated[Names, Field(min_length=1), _what("A,B", "<dataset>_b<base>_inc<step>, such as cub_b0_inc20.")]
    seeds: Annotated[Seeds, _what("N,M", "One run for each; sets the class order too. Default: 1993.")] = [DEFAULT_SEED]
    order_seed: Annotated[Seed | None, _what("N", "Hold the class order still over the seeds.", True)] = None
    data: Annotated[Path | None, _what("PATH", "A folder or file of images, instead of a download.", True)] = None
    class_order: Annotated[PathText | None, _what("natural|FILE", "Instead of the seed's: names or numbers.", True)] = (
        None
    )
    classes: Annotated[Path | None, _what("FILE", "Only the classes that it lists.", True)] = None
    force: Annotated[bool, _what("", "Discard these runs if they exist, and train them again.")] = False

    epc: Annotated[PositiveInt | None, _memory("N", "Exemplars per class.")] = None
    memory_total: Annotated[PositiveInt | None, _memory("N", "Exemplars in total.")] = None
    budget_mb: Annotated[Budget | None, _memory("X", "As many exemplars as fit in X MB beside the rest.")] = None
    count: Annotated[Count, _memory("total|extra|survey", "What a budget counts. Default: total.")] = "total"

    backbone: Annotated[
        str | None, _training("NAME", "Instead of the protocol's; also timm:NAME or file.py:Class.", True)
    ] = None
    weights: Annotated[Path | None, _training("FILE", "A timm backbone's weights, instead of the hub's.", True)] = None
    preprocess: Annotated[
        Preprocess, _training("model|pilot|pilot-uncropped", "A timm backbone's own, or the releases' pixels.", True)
    ] = "model"
    side: Annotated[Side | None, _training("PIXELS", "The images' size, instead of the dataset's.", True)] = None
    augment: Annotated[Augment | None, _training("NAME", "basic, cutout, autoaugment or strong.", True)] = None
    epochs_scale: Annotated[
        float, Field(gt=0, le=1000), _training("F", "Multiply every stage's epochs and milestones.", True)
    ] = 1
    set: Annotated[
        Assignments, _training("METHOD.NAME=VALUE", "Change a setting, as in create.beta=4.", repeats=True)
    ] = {}
    validation: Annotated[
        bool, _training("", "Score on a fifth of the training images, not on the test set.", True)
    ] = False
    precision: Annotated[
        Precision | None, _training("float32|bf16", "Default: bf16 where it is native and faster.", True)
    ] = None
    compile: Annotated[
        Compile,
        _training("off|kernels|graphs", "torch.compile each loss, or replay steps as CUDA graphs. Default: off.", True),
    ] = "off"
    cache_side: Annotated[
        CacheSide | None, _training("PIXELS", "Shrink large images to this short side in the cache.", True)
    ] = None
    tuned: Names = []
    """The methods whose settings `tune` chose. Its config files say so."""

    out: Annotated[Path, _where("DIR", "The folder for runs and tables. Default: results.")] = Path("results")
    cache_gb: Annotated[
        float, Field(ge=0), _where("X", "Above this, images are decoded as they are read. Default: 20.")
    ] = 20
    device: Annotated[
        Literal["auto", "cpu", "cuda", "mps"], _where("auto|cpu|cuda|mps", "Default: auto. mps is untried.")
    ] = "auto"
    tracking_uri: Annotated[
        str | None,
        Field(repr=False),
        _where("URI|none", "MLflow's. Default: MLFLOW_TRACKING_URI, else SQLite in --out."),
    ] = None
    experiment_prefix: Annotated[str, _where("TEXT", "Goes before the names of MLflow's experiments.")] = ""
    jobs: Annotated[int | None, Field(ge=1, le=MAX_RUNS), _where("N", "Runs at a time.")] = None
    executor: Annotated[Literal["local", "ray", "slurm"], _where("local|ray|slurm", "Default: local.")] = "local"
    slurm: Annotated[Assignments, _where("NAME=VALUE", "An sbatch option, as in partition=gpu.", repeats=True)] = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(given := [flag(name) for name in MEMORY_OPTIONS if getattr(self, name)]) > 1:
            raise ValueError(f"{' and '.join(given)} each set the exemplar memory: give one")
        if self.class_order and self.order_seed is not None:
            raise ValueError("--class-order and --order-seed each set the class order: give one")
        check_limit(len(self.methods) * len(self.protocol) * len(self.seeds), MAX_RUNS, "runs in one grid")
        return self

    @classmethod
    def of(cls, config: str | Path | None = None, **options: Any) -> Self:
        """From a TOML file, if any, with the options that are not None laid over it."""
        values = _read_config(Path(config).expanduser()) if config else {}
        options = {name: value for name, value in options.items() if value is not None}
        for name in {*values, *options} - cls.model_fields.keys():
            raise unknown("option", name, cls.model_fields)
        try:
            return cls.model_validate(overlaid(values, options))
        except ValidationError as error:
            name = str(next(iter(error.errors()[0]["loc"]), ""))
            raise UsageError(first_problem(error).replace(name, name and flag(name), 1)) from None

    def but(self, **changes: Any) -> Self:
        cleared = dict.fromkeys(MEMORY_OPTIONS) if any(name in changes for name in MEMORY_OPTIONS) else {}
        return self.of(**dict(self) | cleared | changes)

    @property
    def folder(self) -> Path:
        return self.out.expanduser().absolute()


def declared_options() -> dict[str, Option]:
    fields = Experiment.model_fields.items()
    return {name: mark for name, field in fields for mark in field.metadata if isinstance(mark, Option)}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def overlaid(values: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` over `values`. Settings are merged, and one rule for the exemplars replaces another."""
    values, options = dict(values), dict(options)
    if any(name in options for name in MEMORY_OPTIONS):
        values = {name: value for name, value in values.items() if name not in MEMORY_OPTIONS}
    if "set" in options and "tuned" in values:  # a method whose settings are changed by hand is no longer as tuned
        touched = {setting.partition(".")[0] for setting in assignments(options["set"])}
        values["tuned"] = [name for name in listed(values["tuned"]) if name not in touched]
    if isinstance(values.get("data"), dict) and isinstance(options.get("data"), dict):
        options["data"] = values["data"] | options["data"]
    for name in ("set", "slurm"):
        if isinstance(values.get(name), dict | list | tuple) and isinstance(options.get(name), Iterable):
            options[name] = assignments(values[name]) | assignments(options[name])
    return values | options


def _read_config(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text("utf-8-sig")
        values = None if text.lstrip().startswith("{") else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the config file {path}: {error}") from None
    if values is None:
        raise UsageError(
            f"{path} is JSON, and --config takes TOML; docs/from-pycil.md translates PyCIL's keys to options"
        )
    return relative_to(path, values)


def relative_to(path: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    """Options as they stand in that file, whose paths are relative to it."""
    values = {name.replace("-", "_"): value for name, value in values.items()}
    if isinstance(values.get("data"), dict):  # a paper's, by dataset
        values["data"] = {name: path.parent / Path(str(own)).expanduser() for name, own in values["data"].items()}
    return with_paths(values, lambda text: path.parent / Path(text).expanduser())


def with_paths(options: Mapping[str, Any], place: Callable[[str], Path]) -> dict[str, Any]:
    """With `place` applied to every path in them."""

    def is_path(name: str, value: object) -> bool:
        if name in ("methods", "backbone"):
            return ".py:" in str(value)
        return (
            name in ("data", "out", "weights", "classes", "class_order") and isinstance(value, str) and value != NATURAL
        )

    def placed(name: str, value: Any) -> Any:
        return str(place(value)) if is_path(name, value) else value

    return {
        name: [placed(name, each) for each in listed(value)] if name == "methods" else placed(name, value)
        for name, value in options.items()
    }
