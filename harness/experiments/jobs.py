"""Turns plans into jobs: fetches and decodes the data, and fixes everything that a result depends on."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tomli_w
import torch

from cilbench.data.source import Source
from cilbench.data.store import Store, build_store
from cilbench.engine.code_digest import method_digest
from cilbench.engine.device import default_precision, pick_device
from cilbench.engine.run import Job
from cilbench.experiments.experiment import Experiment, flag
from cilbench.experiments.planning import Plan, default_config, load_source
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
    jobs = []
    for plan, images in zip(plans, work, strict=True):
        dataset = plan.protocol.dataset
        if dataset not in stores:
            source = plan.source or load_source(dataset, experiment)
            stores[dataset] = source, build_store(source, plan.protocol)
        if plan.is_saturated:
            log.warning("%s is saturated: its exemplar memory holds all of the training images", plan.kind.name)
        jobs.append(list(_jobs(plan, *stores[dataset], device, precision, images)))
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
    plan: Plan, source: Source, store: Path, device: torch.device, precision: Precision, work: int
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
            method_reference=_absolute(plan.reference),
            store=store,
            out=experiment.folder,
            device="cuda" if device.type == "cuda" else "cpu",
            class_names=tuple(source.class_names[label] for label in plan.order(seed)),
            command=_command(plan, setup),
            config_toml=_config_toml(plan, setup),
            work=work,
        )


def _absolute(reference: str) -> str:
    return str(Path(reference).expanduser().absolute()) if ".py:" in reference else reference


def _options(plan: Plan, setup: Setup) -> dict[str, Any]:
    """The options that single this run out, where they are not the defaults."""
    shown = {"order_seed", "data", "validation", "precision", "backbone", "augment", "cache_side", "epochs_scale"}
    options = {"methods": plan.reference, "protocol": setup.protocol.name, "seeds": setup.seed}
    options |= plan.experiment.model_dump(mode="json", include=shown, exclude_defaults=True)
    if rule := setup.protocol.exemplars:
        options["epc" if rule.per == "class" else "memory_total"] = rule.count
    return options


def _command(plan: Plan, setup: Setup) -> str:
    words = ["cilbench", "run"]
    for name, value in _options(plan, setup).items():
        words += [flag(name)] if value is True else [flag(name), str(value)]
    for name, value in setup.method.changed.items():
        words += [
            "--set",
            f"{setup.method.name}.{name}={','.join(map(str, value)) if isinstance(value, list) else value}",
        ]
    return shlex.join(words)


def _config_toml(plan: Plan, setup: Setup) -> str:
    """Spells out the defaults too, so that the file repeats the run even after they change."""
    method, protocol = setup.method, setup.protocol
    options = _options(plan, setup) | {"methods": [_absolute(plan.reference)], "seeds": [setup.seed]}
    options |= {"backbone": protocol.backbone, "augment": protocol.augment, "precision": setup.precision}
    if plan.experiment.data:
        options["data"] = str(plan.experiment.data.expanduser().absolute())
    if method.tuned:
        options["tuned"] = [method.name]
    return tomli_w.dumps(options | {"set": settings_table({method.name: method.settings})})


def settings_table(settings: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """For TOML, which has no null."""
    return {
        method: {name: "none" if value is None else value for name, value in own.items()}
        for method, own in settings.items()
    }
