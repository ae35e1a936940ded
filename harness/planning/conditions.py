"""From a schedule and the options to a protocol with every condition resolved."""

from pathlib import Path

from cilbench.data.readers.class_lists import read_classes
from cilbench.data.sizes import natural_side
from cilbench.data.source import Source, some
from cilbench.methods.parts.backbones import BACKBONES, TIMM, TOY_VIT
from cilbench.planning.options import NATURAL, Experiment
from cilbench.planning.pretrained import as_in_pilot, for_timm, unknown_backbone
from cilbench.protocols.datasets import DATASETS, custom_dataset
from cilbench.protocols.errors import UsageError
from cilbench.protocols.memory import ExemplarRule
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.schedule import Schedule
from cilbench.reuse.backbones import FixedBackbone


def resolve_protocol(
    schedule: Schedule, experiment: Experiment, source: Source | None, backbone: FixedBackbone | None = None
) -> Protocol:
    if source and schedule.is_custom:
        dataset = custom_dataset(len(source.class_names), natural_side(source), len(source.train), len(source.test))
    else:
        dataset = DATASETS[schedule.dataset]
    classes, side = len(source.class_names) if source else dataset.classes, experiment.side or dataset.side
    standard = Protocol.standard(schedule, dataset.changed(classes, side))
    changes = {
        "resized": side != dataset.side,
        "order": _order(experiment.class_order, classes, source),
        "backbone": experiment.backbone,
        "augment": experiment.augment,
        "cache_side": standard.cache_side and experiment.cache_side,
        "exemplars": (experiment.epc and ExemplarRule(count=experiment.epc, per="class"))
        or (experiment.memory_total and ExemplarRule(count=experiment.memory_total, per="total")),
    }
    protocol = standard.model_copy(update={name: value for name, value in changes.items() if value})
    if protocol.backbone.startswith(TIMM):
        protocol = for_timm(protocol, experiment.weights)
        return protocol if experiment.preprocess == "model" else as_in_pilot(protocol, experiment)
    if experiment.weights or experiment.preprocess != "model":
        raise UsageError(f"{'--weights' if experiment.weights else '--preprocess'} needs --backbone timm:NAME")
    if backbone:
        name = backbone.entry.replace(":", ".py:")
        return protocol.model_copy(update={"backbone": name, "own_backbone": backbone.described(side)})
    if protocol.backbone not in (*BACKBONES, TOY_VIT):
        raise unknown_backbone(protocol.backbone)
    return protocol


def _order(given: str | None, classes: int, source: Source | None) -> tuple[int, ...] | None:
    if given is None or source is None or given == NATURAL:
        return tuple(range(classes)) if given else None
    order = read_classes(Path(given), source.class_names)
    if missing := {*range(classes)} - {*order}:
        names = some(source.class_names[label] for label in missing)
        raise UsageError(f"{given} leaves out {names}; to use only its classes, pass it as --classes too")
    return tuple(order)
