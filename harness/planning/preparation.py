"""Turns plans into jobs: fetches and decodes the data, and fixes everything that a result depends on."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from cilbench.data.checks import check_pixels, count_in_both
from cilbench.data.source import Source
from cilbench.data.store import GB, Store, build_store
from cilbench.planning.forecast import TaskForecast
from cilbench.planning.hardware import Hardware, choose_hardware
from cilbench.planning.job import Job
from cilbench.planning.options import Experiment
from cilbench.planning.plans import Plan, load_source
from cilbench.planning.pretrained import fetch_weights
from cilbench.planning.repeating import command_for, config_for
from cilbench.protocols.errors import UsageError
from cilbench.protocols.limits import MAX_RUNS, check_limit
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.values import digest
from cilbench.records.record import DataSetup, MethodSetup, Setup
from cilbench.reuse.code import our_digest
from cilbench.reuse.first_tasks import planned_key

log = logging.getLogger(__name__)


def make_jobs(plans: Sequence[Plan]) -> list[list[Job]]:
    """For each plan, a job per seed."""
    check_limit(sum(len(plan.experiment.seeds) for plan in plans), MAX_RUNS, "runs in one grid")
    methods = [_method_setup(plan) for plan in plans]  # mistakes first, downloads after
    hardware = [choose_hardware(plan.experiment, plan.protocol) for plan in plans]
    for plan, place in zip(plans, hardware, strict=True):
        if place.device == "mps" and plan.tasks[-1].holds_float64:
            raise UsageError(f"{plan.kind.name} keeps float64 tensors, which Apple's GPUs lack: pass --device cpu")
    stores: dict[object, tuple[Source, Path, int]] = {}
    fetched = cache(fetch_weights)
    jobs = []
    for plan, method, place in zip(plans, methods, hardware, strict=True):
        experiment, protocol = plan.experiment, plan.protocol
        data = (
            protocol.dataset,
            protocol.side,
            protocol.cache_side,
            experiment.data,
            experiment.classes,
            experiment.validation,
        )
        if data not in stores:
            source = plan.source or load_source(protocol.dataset, experiment)
            store = checked_store(source, protocol, experiment)
            stores[data] = source, store, count_in_both(source, Store.open(store))
        if plan.is_saturated:
            log.warning("%s is saturated: its exemplar memory holds all of the training images", plan.kind.name)
        weights = None
        if pretrained := protocol.pretrained:
            weights = fetched(protocol.backbone, experiment.weights)
            pinned = {"pretrained": pretrained.model_copy(update={"weights": weights.stem})}
            plan = replace(plan, protocol=protocol.model_copy(update=pinned))
        jobs.append(list(_jobs(plan, method, *stores[data], weights, place)))
    try:
        plans[0].experiment.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use {plans[0].experiment.out} as the output folder: {error.strerror}") from None
    return jobs


def checked_store(source: Source, protocol: Protocol, experiment: Experiment) -> Path:
    folder = build_store(source, protocol, our_digest("cilbench.data.store"), experiment.cache_gb * GB)
    check_pixels(source, Store.open(folder))
    return folder


def _method_setup(plan: Plan) -> MethodSetup:
    kind = plan.kind
    return MethodSetup(
        name=kind.name,
        title=kind.title,
        headline=kind.headline,
        source=plan.config.provenance,
        settings=plan.config.settings(),
        changed=plan.changed_settings,
        tuned=kind.name in plan.experiment.tuned,
        code=plan.method.code,
        stages=digest([_recipes(task) for task in plan.tasks])[:12],
        entry=plan.method.entry,
        notes=plan.config.notes(),
    )


def _recipes(task: TaskForecast) -> list[object]:
    return [(stage.name, stage.recipe and stage.recipe.model_dump()) for stage in task.stages]


def _jobs(
    plan: Plan, method: MethodSetup, source: Source, store: Path, in_both: int, weights: Path | None, hardware: Hardware
) -> Iterator[Job]:
    experiment, first = plan.experiment, plan.tasks[0]
    work = sum(stage.images * stage.recipe.epochs for task in plan.tasks for stage in task.stages if stage.recipe)
    data = DataSetup(
        name=experiment.data and experiment.data.expanduser().resolve().name,
        layout=source.layout,
        split=source.split,
        in_both=in_both,
        subset=experiment.classes and experiment.classes.name,
        order=experiment.class_order and Path(experiment.class_order).name,
        validation=experiment.validation,
        train_images=len(source.train),
        test_images=len(source.test),
        fingerprint=Store.open(store).fingerprint,
    )
    trains_first = any(stage.recipe for stage in first.stages)
    is_frozen = plan.kind.frozen_features and plan.protocol.pretrained and not work
    for seed in experiment.seeds:
        setup = Setup(
            method=method,
            protocol=plan.protocol,
            data=data,
            epochs_scale=experiment.epochs_scale,
            precision=hardware.precision,
            seed=seed,
            order_seed=experiment.order_seed,
        )
        yield Job(
            setup=setup,
            files=plan.method.files,
            backbone_files=plan.backbone.files if plan.backbone else (),
            store=store,
            weights=weights,
            out=experiment.folder,
            device=hardware.device,
            compile=experiment.compile,
            first_task=planned_key(plan.method, setup, _recipes(first), first.is_balanced) if trains_first else None,
            has_frozen_features=bool(is_frozen),
            is_forced=experiment.force,
            class_names=tuple(source.class_names[label] for label in plan.order(seed)),
            commits=plan.method.commits,
            command=command_for(plan, setup),
            config_toml=config_for(plan, setup),
            work=work,
        )
