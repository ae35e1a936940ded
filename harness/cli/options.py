"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cilbench.experiments.experiment import Experiment, flag
from cilbench.reporting.table import Format

Out = Annotated[Path, Option(metavar="DIR", help="The folder that holds the runs.")]
Protocols = Annotated[
    str, Option("--protocols", "--protocol", metavar="A,B", help="Only these protocols, in this order.")
]
Methods = Annotated[str, Option(metavar="A,B", help="Only these methods, in this order.")]
TableFormat = Annotated[Format, Option("--format", help="How to print the table.")]
RESULTS = Path("results")

# Values stay text here: `Experiment` checks them, in the same way for files and for Python.
_EXPERIMENT_OPTIONS: dict[str, dict[str, tuple[str, str]]] = {
    "What to run": {
        "methods": ("A,B", "Names from `cilbench list`, or path/to/file.py:Class."),
        "protocol": ("A,B", "<dataset>_b<base>_inc<step>, such as cub_b0_inc20."),
        "seeds": ("N,M", "One run for each; sets the class order too. Default: 1993."),
        "order_seed": ("N", "Hold the class order still over the seeds."),
        "data": ("PATH", "A folder or file of images, instead of a download."),
        "config": ("FILE.toml", "Read options from a file; those given here win."),
    },
    "Memory": {
        "epc": ("N", "Exemplars per class."),
        "memory_total": ("N", "Exemplars in total."),
        "budget_mb": ("X", "As many exemplars as fit in X MB beside the rest."),
        "count": ("total|extra|survey", "What a budget counts. Default: total."),
    },
    "Training": {
        "backbone": ("NAME", "Instead of the protocol's; timm:NAME is pre-trained."),
        "weights": ("FILE", "A timm backbone's weights, instead of the hub's."),
        "augment": ("NAME", "basic, cutout, autoaugment or strong."),
        "epochs_scale": ("F", "Multiply every stage's epochs and milestones."),
        "set": ("METHOD.NAME=VALUE", "Change a setting, as in create.beta=4. Repeatable."),
        "validation": ("", "Score on a fifth of the training images, not on the test set."),
        "precision": ("float32|bf16", "Default: bf16 on CUDA, else float32."),
        "compile": ("off|kernels|graphs", "torch.compile each loss, or use CUDA graphs too. Default: off."),
        "cache_side": ("PIXELS", "Shrink large images to this short side in the cache."),
    },
    "Where": {
        "out": ("DIR", "The folder for runs and tables. Default: results."),
        "device": ("auto|cpu|cuda", "Default: auto."),
        "tracking_uri": ("URI|none", "MLflow's. Default: MLFLOW_TRACKING_URI, else SQLite in --out."),
        "jobs": ("N", "Runs at a time."),
        "executor": ("local|ray|slurm", "Default: local."),
        "slurm": ("NAME=VALUE", "An sbatch option, as in partition=gpu. Repeatable."),
    },
}
_TYPES: dict[str, Any] = {"set": list[str] | None, "slurm": list[str] | None, "validation": bool | None}


def takes_experiment(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the run options, gathered into its first argument. Its own options replace their namesakes."""
    own = dict(list(inspect.signature(command).parameters.items())[1:])
    shared = {
        name: inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                _TYPES.get(name, str | None),
                Option(flag(name), metavar=metavar or None, help=text, rich_help_panel=panel),
            ],
        )
        for panel, options in _EXPERIMENT_OPTIONS.items()
        for name, (metavar, text) in options.items()
        if name not in own
    }

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        command(Experiment.of(**{name: values.pop(name) for name in shared}), **values)

    parameters = [*(each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in own.values()), *shared.values()]
    vars(gathered)["__signature__"] = inspect.Signature(parameters)
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered
