"""Resolves an experiment into a plan for each method and protocol. All checks happen here, before any training."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cilbench.data.readers.locate import is_at_hand, open_source
from cilbench.data.source import Source
from cilbench.methods import MethodConfig, Protocol
from cilbench.methods.core.registry import MethodType
from cilbench.methods.parts.vit import STANDARD_VIT
from cilbench.planning.conditions import resolve_protocol
from cilbench.planning.forecast import TaskForecast, forecast
from cilbench.planning.options import NATURAL, Experiment
from cilbench.protocols.datasets import DATASETS
from cilbench.protocols.errors import UsageError, first_problem, unknown
from cilbench.protocols.memory import COUNTS, MB, Count, ExemplarRule, Footprint
from cilbench.protocols.schedule import Schedule
from cilbench.records.record import Precision
from cilbench.reuse.backbones import FixedBackbone, fix_backbone
from cilbench.reuse.methods import FixedMethod, explained, fix_method

log = logging.getLogger(__name__)


class DoesNotFit(UsageError):
    """A method needs more memory than it was given."""


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    reference: str
    method: FixedMethod
    config: MethodConfig
    protocol: Protocol
    source: Source | None
    """None for data that has yet to be downloaded."""
    backbone: FixedBackbone | None = None

    @property
    def kind(self) -> MethodType:
        return self.method.kind

    @cached_property
    def changed_settings(self) -> dict[str, Any]:
        defaults = default_config(self.kind, self.protocol).settings()
        return {name: value for name, value in self.config.settings().items() if value != defaults.get(name)}

    @cached_property
    def class_sizes(self) -> list[int]:
        return self.source.class_sizes if self.source else DATASETS[self.protocol.dataset].nominal_class_sizes()

    def order(self, seed: int) -> list[int]:
        fixed = self.experiment.order_seed
        return self.protocol.class_order(seed if fixed is None else fixed)

    @cached_property
    def tasks(self) -> list[TaskForecast]:
        return self.forecast()

    def forecast(self, peaks_in: Precision | None = None) -> list[TaskForecast]:
        """For the first seed. Other class orders differ only where the classes differ in size."""
        sizes = [self.class_sizes[label] for label in self.order(self.experiment.seeds[0])]
        with _asking(self.kind):
            network = self.backbone.network() if self.backbone else None
            scale = self.experiment.epochs_scale
            return forecast(self.kind, self.config, self.protocol, sizes, scale, network, peaks_in)

    @property
    def footprint(self) -> Footprint:
        return self.tasks[-1].footprint

    @property
    def is_saturated(self) -> bool:
        """Whether the exemplar memory has room for all of the training data."""
        return self.protocol.exemplars is not None and self.footprint.exemplars >= sum(self.class_sizes)

    def within(self, budget_bytes: int, count: Count) -> "Plan":
        """With as many exemplars as fit beside the method's largest model and statistics."""
        fixed = max(task.footprint.counted(count) - task.footprint.exemplar_bytes for task in self.tasks)
        each, classes = self.tasks[-1].bytes_per_exemplar, self.protocol.classes
        least = (
            fixed + {"exemplars": classes, "no images": 0, "all images": sum(self.class_sizes)}[self.kind.keeps] * each
        )
        if budget_bytes < least:
            shortfall = (
                "buys less than one exemplar per class" if self.protocol.exemplars and budget_bytes >= fixed else ""
            )
            raise DoesNotFit(
                f"{self.kind.name} does not fit in {budget_bytes / MB:.4g} MB{shortfall and f', which {shortfall}'}: "
                f"it needs {math.ceil(least / MB * 1000) / 1000:g} MB of {COUNTS[count]}"
            )
        if self.protocol.exemplars is None:
            return self
        rule = ExemplarRule(count=(budget_bytes - fixed) // each, per="total")
        return replace(self, protocol=self.protocol.model_copy(update={"exemplars": rule}))


class Reads:
    """The user's code and data, each read once however often a command plans."""

    def __init__(self) -> None:
        self.method, self.backbone, self._open = cache(fix_method), cache(fix_backbone), cache(_open)
        self.say_once = cache(log.info)

    def source(self, dataset: str, experiment: Experiment) -> Source:
        return self._open(dataset, experiment.data, experiment.classes, experiment.validation)


def make_plans(experiment: Experiment, reads: Reads | None = None) -> list[Plan]:
    """Reads the list of any data that is at hand, but downloads and decodes nothing."""
    reads = reads or Reads()
    schedules = list(dict.fromkeys(map(Schedule.parse, experiment.protocol)))
    methods = {reference: reads.method(reference) for reference in experiment.methods}
    experiment = _with_a_vit_if_needed(experiment, [method.kind for method in methods.values()], reads)
    overrides = _overrides(experiment, [method.kind.name for method in methods.values()])
    backbone = reads.backbone(experiment.backbone) if experiment.backbone and ".py" in experiment.backbone else None
    needs_data = experiment.data or experiment.classes or experiment.class_order not in (None, NATURAL)
    sources = {
        name: reads.source(name, experiment) if needs_data or is_at_hand(name) else None
        for name in dict.fromkeys(schedule.dataset for schedule in schedules)
    }
    plans = []
    for schedule in schedules:
        source = sources[schedule.dataset]
        shared = resolve_protocol(schedule, experiment, source, backbone)
        for reference, method in methods.items():
            kind = method.kind
            protocol = shared if kind.keeps == "exemplars" else shared.model_copy(update={"exemplars": None})
            config = default_config(kind, protocol).overridden(overrides[kind.name], kind.name)
            plan = Plan(experiment, reference, method, config, protocol, source, backbone)
            if experiment.budget_mb:
                plan = plan.within(int(experiment.budget_mb * MB), experiment.count)
            elif protocol.exemplars and not protocol.exemplars.quota(protocol.classes):
                raise UsageError(
                    f"{protocol.exemplars} is less than one exemplar for each of {protocol.classes} classes"
                )
            plans.append(plan)
    return plans


def _with_a_vit_if_needed(experiment: Experiment, kinds: list[MethodType], reads: Reads) -> Experiment:
    needing, others = (", ".join(kind.name for kind in kinds if kind.needs_vit is needs) for needs in (True, False))
    if experiment.backbone or not needing:
        return experiment
    if others:
        raise UsageError(
            f"a ViT is needed by {needing}, and {others} would get the protocol's ResNet: "
            f"pass --backbone {STANDARD_VIT} for all of them, or run them apart"
        )
    reads.say_once(f"no --backbone was given, so {needing} will use ViT-B/16 from ImageNet-21K ({STANDARD_VIT})")
    return experiment.model_copy(update={"backbone": STANDARD_VIT})


Planner = Callable[[Experiment], list[Plan]]


def planner() -> Planner:
    return partial(make_plans, reads=Reads())


def default_config(kind: MethodType, protocol: Protocol) -> MethodConfig:
    with _asking(kind):
        return kind.defaults_on(protocol)


@contextmanager
def _asking(kind: MethodType) -> Iterator[None]:
    """What goes wrong in a method before any training is a mistake in it or in its settings."""
    try:
        yield
    except UsageError:
        raise
    except ValidationError as error:
        raise UsageError(f"the settings of {kind.name} are not valid: {first_problem(error)}") from None
    except Exception as error:
        raise UsageError(f"{kind.name} cannot be built with these settings: {explained(error)}") from error


def load_source(dataset: str, experiment: Experiment) -> Source:
    return _open(dataset, experiment.data, experiment.classes, experiment.validation)


def _open(dataset: str, data: Path | None, classes: Path | None, validation: bool) -> Source:
    source = open_source(dataset, data, classes)
    return source.for_validation() if validation else source


def _overrides(experiment: Experiment, names: list[str]) -> dict[str, dict[str, Any]]:
    overrides: dict[str, dict[str, Any]] = {name: {} for name in names}
    if len(overrides) < len(names):
        raise UsageError(f"two of the methods are named '{max(names, key=names.count)}'")
    for setting, value in experiment.set.items():
        method, _, name = setting.partition(".")
        if not name:
            raise UsageError(f"the setting '{setting}' names no method; did you mean '{names[0]}.{setting}'?")
        if method not in overrides:
            raise UsageError(
                f"the setting '{setting}' is for no method in this run: {unknown('method', method, names)}"
            )
        overrides[method][name] = value
    return overrides
