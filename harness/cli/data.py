"""`cilbench data`."""

import logging
from pathlib import Path

import click

from cilbench.cli.options import PATH, format_option
from cilbench.planning.options import Experiment
from cilbench.protocols.datasets import CUSTOM
from cilbench.protocols.errors import UsageError
from cilbench.protocols.schedule import Schedule
from cilbench.records.table import Table
from cilbench.reporting.cells import Format, cells

log = logging.getLogger(__name__)

_NAMES_SHOWN = 12


@click.command("data")
@click.argument("path", type=PATH, required=False)
@click.option("--dataset", metavar="NAME", default=CUSTOM, help="Read it as this dataset. Default: custom.")
@click.option("--classes", metavar="FILE", help="As for `run`.")
@click.option("--side", metavar="PIXELS", help="As for `run`.")
@click.option("--augment", metavar="NAME", help="As for `run`.")
@click.option("--cache-gb", metavar="X", help="As for `run`.")
@click.option("--preview", type=PATH, metavar="FILE.png", help="Write a sheet of images as the network gets them.")
@format_option
def data_command(path: Path | None, dataset: str, preview: Path | None, format: Format, **options: str | None) -> None:
    """Say what is found in PATH, and how. It decodes the images into the cache, as `run` would."""
    from cilbench.data.checks import count_in_both
    from cilbench.data.preview import save_preview
    from cilbench.data.store import Store
    from cilbench.planning.conditions import resolve_protocol
    from cilbench.planning.plans import load_source
    from cilbench.planning.preparation import checked_store
    from cilbench.reporting.render import print_table

    if preview and preview.suffix.lower() != ".png":
        raise UsageError(f"--preview writes a PNG file, so its name must end in .png, unlike {preview.name}")
    schedule = Schedule.parse(f"{dataset}_b0_inc1")
    experiment = Experiment.of(methods="any", protocol=schedule.name, data=path, **options)
    source = load_source(schedule.dataset, experiment)
    protocol = resolve_protocol(schedule, experiment, source)
    store, names = Store.open(checked_store(source, protocol, experiment)), source.class_names
    row = {"layout": source.layout, "classes": names, "train": len(source.train), "test": len(source.test)}
    row |= {"side": protocol.side, "in_both": count_in_both(source, store, refuses=False)}
    shown = ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
    table = Table(
        headers=["Layout", "Classes", "Train", "Test", "Side", "In both"],
        rows=[cells(*(row | {"classes": len(names)}).values())],
        caption=f"Split: {source.split}. Classes in label order: {shown}.",
        data=[row | {"split": source.split, "fingerprint": store.fingerprint}],
    )
    print_table(table, format)
    if preview:
        save_preview(store, names, protocol, preview.expanduser())
        log.info("Preview: %s", preview)
