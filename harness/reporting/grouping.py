"""Decides which runs may be averaged, which may be compared, and how to tell the rest apart."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from cilbench.protocols.datasets import DATASETS, Dataset, custom_dataset
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.schedule import Schedule
from cilbench.protocols.values import digest
from cilbench.records.record import Record, Setup
from cilbench.reporting.cells import TIMES


class NamedRecord(Record):
    """One whose row the user has named. That name stands alone, with no notes."""

    row_title: str

    @classmethod
    def of(cls, record: Record, title: str | None) -> Record:
        fields = {name: getattr(record, name) for name in Record.model_fields}
        return record if title is None else cls.model_construct(**fields, row_title=title)


@dataclass(eq=False)
class Series:
    """Runs that differ in nothing but their seeds."""

    records: list[Record]
    fixed_order: int | None
    notes: list[str] = field(default_factory=list)
    """What sets it apart from the method's defaults and from the rest of its arena."""

    @property
    def setup(self) -> Setup:
        return self.records[0].setup

    @property
    def label(self) -> str:
        return self._labelled(self.notes)

    @property
    def label_without_memory(self) -> str:
        """For tables and figures that give the exemplars a column or an axis."""
        return self._labelled([note for note in self.notes if note != str(self.setup.protocol.exemplars)])

    def _labelled(self, notes: list[str]) -> str:
        if isinstance(self.records[0], NamedRecord):
            return self.records[0].row_title
        return self.setup.method.title + (f" ({', '.join(notes)})" if notes else "")


@dataclass
class Arena:
    """Series that met the same data, schedule, backbone, augmentation and share of the epochs."""

    schedule: Schedule
    series: list[Series] = field(default_factory=list)
    departures: list[str] = field(default_factory=list)
    """How it differs from the standard protocol of its name."""
    mark: str = ""
    names_exemplars: bool = True
    """False where a column or the rows' own names give them."""

    @property
    def title(self) -> str:
        schedule = self.schedule
        dataset = DATASETS[schedule.dataset].title if schedule.dataset in DATASETS else self._data_name
        return f"{dataset} {schedule.title}{self.mark}"

    @property
    def _data_name(self) -> str | None:
        return self.series[0].setup.data.name if self.series else "Custom"


def grouped[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def arenas(records: Sequence[Record]) -> list[Arena]:
    """In the order in which the records bring them up."""
    all_series = [
        series
        for equal in grouped(
            records, lambda record: digest(record.setup.conditions(), vars(record).get("row_title"))
        ).values()
        for series in _by_class_order(list({record.setup.seeds: record for record in equal}.values()))
    ]
    found = [_arena(series) for series in grouped(all_series, _shared_conditions).values()]
    _tell_apart(found)
    for namesakes in grouped(found, lambda arena: arena.title).values():
        for number, arena in enumerate(namesakes, start=1):
            if len(namesakes) > 1:
                arena.mark = f" ({number})"
            arena.mark += "*" * bool(arena.departures)
    return found


def _by_class_order(records: list[Record]) -> list[Series]:
    """Seeds over one fixed order and seeds over their own orders measure different spreads."""
    records.sort(key=lambda record: record.setup.seed)
    by_order = grouped(records, lambda record: record.setup.class_order_seed)
    fixed = {order: runs for order, runs in by_order.items() if any(run.setup.seed != order for run in runs)}
    free = [record for record in records if record.setup.seed == record.setup.class_order_seed]
    has_own_runs = any(record.setup.seed not in fixed for record in free)
    return [Series(free, None)] * has_own_runs + [Series(runs, order) for order, runs in fixed.items()]


def _shared_conditions(series: Series) -> str:
    setup = series.setup
    return digest(setup.protocol.model_dump(exclude={"exemplars"}), setup.data.fingerprint, setup.epochs_scale)


def _arena(members: list[Series]) -> Arena:
    setup = members[0].setup
    protocol, data = setup.protocol, setup.data
    dataset = DATASETS.get(protocol.dataset) or custom_dataset(
        protocol.classes, protocol.side, data.train_images, data.test_images
    )
    standard = Protocol.standard(
        protocol, dataset.changed(protocol.classes, protocol.side if protocol.resized else dataset.side)
    )
    departures = [
        f"{name.replace('_', ' ')} {getattr(protocol, name)}"
        for name in ("backbone", "augment", "cache_side")
        if getattr(protocol, name) != getattr(standard, name)
    ]
    if protocol.own_backbone:
        departures[0] += f" (version {protocol.own_backbone.code[:6]})"
    if protocol.resized:
        departures.append(f"side {protocol.side} px")
    if data.subset:
        departures.append(f"the {protocol.classes} classes of {data.subset}")
    if protocol.order:
        departures.append("natural class order" if data.order == "natural" else f"class order of {data.order}")
    if protocol.pretrained:
        departures.append(f"pre-trained weights {protocol.pretrained.weights[:8]}")
    if protocol.preprocess != "model":
        uncropped = " and no test crop" * (protocol.preprocess == "pilot-uncropped" and protocol.has_small_images)
        departures.append(f"LAMDA-PILOT's preprocessing (raw pixels with crops at {protocol.input_side} px{uncropped})")
    if setup.epochs_scale != 1:
        departures.append(f"epochs {TIMES}{setup.epochs_scale:g}")
    if data.validation:
        departures.append("scored on validation images")
    elif not data.subset and is_other_size(data.train_images, data.test_images, dataset):
        departures.append("other data")
    rules = {series.setup.protocol.exemplars for series in members} - {None}
    if len(rules) == 1 and rules != {standard.exemplars}:
        departures.append(f"exemplars {next(iter(rules))}")

    for series in members:
        rule = series.setup.protocol.exemplars
        series.notes = [str(rule)] if len(rules) > 1 and rule not in (None, standard.exemplars) else []
    is_named = len(rules) > 1 and any(isinstance(series.records[0], NamedRecord) for series in members)
    return Arena(protocol.schedule, members, departures, names_exemplars=not is_named)


def is_other_size(train_images: int, test_images: int, dataset: Dataset) -> bool:
    """Copies of ImageNet-100 differ by a few hundred images, since its classes do in size, and so do 80/20 splits."""
    test_slack = 0 if dataset.has_own_split else 0.02
    return (
        abs(train_images / dataset.train_images - 1) > 0.02 or abs(test_images / dataset.test_images - 1) > test_slack
    )


def _tell_apart(found: list[Arena]) -> None:
    """A label is a row across all the protocols, so what differs between any two series of a title goes into it."""
    everything = [series for arena in found for series in arena.series]
    mixed_precision = len({series.setup.precision for series in everything}) > 1
    for namesakes in grouped(everything, lambda series: series.setup.method.title).values():
        names = {series.setup.method.name for series in namesakes}
        versions = grouped(
            {(each.setup.method.name, each.setup.method.code) for each in namesakes}, lambda pair: pair[0]
        )
        for series in namesakes:
            method = series.setup.method
            series.notes += [
                *([method.name] if len(names) > 1 else []),
                *(["own network"] if series.records[0].has_own_network else []),
                *(["tuned"] if method.tuned else [f"{name}={value}" for name, value in method.changed.items()]),
                *([series.setup.precision] if mixed_precision else []),
                *([f"order {series.fixed_order}"] if series.fixed_order is not None else []),
                *([f"version {method.version}"] if len(versions[method.name]) > 1 else []),
            ]
    # What is left differs in its defaults, or in what tuning chose.
    for namesakes in (own for arena in found for own in grouped(arena.series, lambda series: series.label).values()):
        for series in namesakes if len(namesakes) > 1 else ():
            method, others = series.setup.method, [other.setup.method.settings for other in namesakes]
            differing = [
                name for name, value in method.settings.items() if any(own.get(name) != value for own in others)
            ]
            series.notes += [f"{name}={method.settings[name]}" for name in differing] or [f"stages {method.stages}"]
