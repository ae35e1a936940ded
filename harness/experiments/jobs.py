"""Turns plans into jobs: fetches and decodes the data, and fixes everything that a result depends on."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from cilbench.data.source import Source
from cilbench.data.store import Store, build_store
from cilbench.engine.code_digest import method_digest
from cilbench.engine.device import default_precision, pick_device
from cilbench.engine.job import Job
from cilbench.experiments.experiment import Experiment
from cilbench.experiments.planning import Plan, default_config, load_source
from cilbench.experiments.pretrained import fetch_weights
from cilbench.experiments.repeating import absolute_reference, command_for, config_for
from cilbench.protocols.errors import UsageError
from cilbench.protocols.limits import MAX_RUNS, check_limit
from cilbench.reporting.records import DataSetup, MethodSetup, Precision, Setup

log = logging.getLogger(__name__)


def make_jobs(plans: Sequence[Plan]) -> list[list[Job]]:
    """For each plan, a job per seed."""
    check_limit(sum(len(plan.experiment.seeds) for plan in plans), MAX_RUNS, "runs in one grid")
    experiment = plans[0].experiment
    device, precision = _hardware(experiment)
    work = [sum(s.images * s.recipe.epochs for task in plan.tasks for s in task.stages if s.recipe) for plan in plans]
    stores: dict[str, tuple[Source, Path]] = {}
    fetched = cache(fetch_weights)
    jobs = []
    for plan, images in zip(plans, work, strict=True):
        dataset = plan.protocol.dataset
        if dataset not in stores:
            source = plan.source or load_source(dataset, experiment)
            stores[dataset] = source, build_store(source, plan.protocol)
        if plan.is_saturated:
            log.warning("%s is saturated: its exemplar memory holds all of the training images", plan.kind.name)
        weights = None
        if pretrained := plan.protocol.pretrained:
            weights = fetched(plan.protocol.backbone, experiment.weights)
            pinned = {"pretrained": pretrained.model_copy(update={"weights": weights.stem})}
            plan = replace(plan, protocol=plan.protocol.model_copy(update=pinned))
        jobs.append(list(_jobs(plan, *stores[dataset], weights, device, precision, images)))
    try:
        experiment.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use {experiment.out} as the output folder: {error.strerror}") from None
    return jobs


def _hardware(experiment: Experiment) -> tuple[torch.device, Precision]:
    if experiment.executor != "local" and experiment.device == "cuda":  # the GPUs are the cluster's, not this machine's
        return torch.device("cuda"), experiment.precision or "bf16"
    device = pick_device(experiment.device)
    if experiment.executor != "local" and experiment.device == "auto" and device.type == "cpu":
        log.warning("this machine has no GPU, so the jobs ask for none; pass --device cuda to use the cluster's")
    return device, experiment.precision or default_precision(device)


def _jobs(
    plan: Plan, source: Source, store: Path, weights: Path | None, device: torch.device, precision: Precision, work: int
) -> Iterator[Job]:
    experiment, kind = plan.experiment, plan.kind
    settings, defaults = plan.config.settings(), default_config(kind, plan.protocol).settings()
    method = MethodSetup(
        name=kind.name,
        title=kind.title,
        headline=kind.headline,
        source=plan.config.source,
        settings=settings,
        changed={name: value for name, value in settings.items() if value != defaults.get(name)},
        tuned=kind.name in experiment.tuned,
        code=method_digest(kind),
    )
    data = DataSetup(
        name=experiment.data and experiment.data.expanduser().resolve().name,
        split=source.split,
        validation=experiment.validation,
        train_images=len(source.train),
        test_images=len(source.test),
        fingerprint=Store.open(store).fingerprint,
    )
    for seed in experiment.seeds:
        setup = Setup(
            method=method,
            protocol=plan.protocol,
            data=data,
            epochs_scale=experiment.epochs_scale,
            precision=precision,
            seed=seed,
            order_seed=experiment.order_seed,
        )
        yield Job(
            setup=setup,
            method_reference=absolute_reference(plan.reference),
            store=store,
            weights=weights,
            out=experiment.folder,
            device="cuda" if device.type == "cuda" else "cpu",
            compile=experiment.compile,
            class_names=tuple(source.class_names[label] for label in plan.order(seed)),
            command=command_for(plan, setup),
            config_toml=config_for(plan, setup),
            work=work,
        )
