"""What the runs that are already in the output folder mean for a command's jobs."""

import logging
import shlex
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from cilbench.engine.tensors import damage
from cilbench.files import write_text
from cilbench.planning.job import Job
from cilbench.protocols.errors import UsageError
from cilbench.protocols.values import digest
from cilbench.records import folders
from cilbench.records.record import MethodSetup, Record, Setup, now, read_record

log = logging.getLogger(__name__)


def finished_earlier(jobs: Sequence[Job]) -> dict[str, Record]:
    """The jobs' finished records by key, under today's labels."""
    for job in jobs:
        if job.is_forced:
            _forget(job)
    by_key = {job.setup.key: job for job in jobs}
    titles = {(job.setup.method.name, job.setup.method.code): job.setup.method.title for job in jobs}
    found, other_versions, namesakes = {}, defaultdict(list), _namesakes(jobs)
    newest = {record.lineage: record for _, record in sorted(namesakes, key=lambda pair: pair[1].last_wanted)}
    for folder, record in namesakes:
        setup, method = record.setup, record.setup.method
        if (asked := by_key.get(setup.key)) and folder == asked.folder:
            _check_model(folder, record)
            if newest[record.lineage].setup.method.code != method.code:  # an edit was undone, and tables must follow
                (record := record.model_copy(update={"asked_again": now()})).save(folder)
            found[setup.key] = _relabelled(record, asked)
        elif titles.get((method.name, method.code), method.title) != method.title:  # a row of a table has one title
            record.retitled(titles[method.name, method.code]).save(folder)
        other_versions[_without_method(setup)].append(method)
    if found:
        log.info("%d of %d runs are already finished", len(found), len(by_key))
    for name in dict.fromkeys(job.setup.method.name for job in jobs):
        pending = [job.setup for key, job in by_key.items() if key not in found and job.setup.method.name == name]
        if older := [version for setup in pending if (version := _earlier_version(setup, other_versions))]:
            log.warning(
                "%s: the code has changed since %s (version %s, now %s); training again, and keeping the old results",
                *(name, "a finished run" if len(older) == 1 else f"{len(older)} finished runs"),
                *(", ".join(sorted(set(older))), pending[0].method.version),
            )
    return found


def rebuilding_command(folder: Path, record: Record) -> str:
    """With the run's own copies of outside code, since the originals may have been edited."""
    words = ["cilbench", "run", "--config", folder / folders.CONFIG, "--out", folder.absolute().parents[2], "--force"]
    if record.lineage[1] and (entry := record.setup.method.entry):
        words += ["--methods", folder / folders.CODE / entry.replace(":", ".py:")]
    if own := record.setup.protocol.own_backbone:
        words += ["--backbone", folder / folders.BACKBONE_CODE / own.entry.replace(":", ".py:")]
    return shlex.join(map(str, words))


def _namesakes(jobs: Sequence[Job]) -> list[tuple[Path, Record]]:
    """The finished runs of methods with the jobs' names."""
    patterns = {f"runs/*/{job.setup.folder_stem}*" for job in jobs}
    paths = sorted({path for pattern in patterns for path in jobs[0].out.glob(pattern)})
    return [(path, record) for path in paths if (record := read_record(path)) and record.status == "finished"]


def _without_method(setup: Setup) -> str:
    return digest(setup.conditions() | {"method": setup.method.name}, setup.seed, setup.class_order_seed)


def _earlier_version(setup: Setup, finished: Mapping[str, list[MethodSetup]]) -> str | None:
    """That of a run which differs only in its code, which may since have gained settings."""
    others = finished.get(_without_method(setup), [])
    alike = [other for other in others if other.settings.items() <= setup.method.settings.items()]
    return next((other.version for other in alike if setup.method.changed.keys() <= other.settings.keys()), None)


def _relabelled(record: Record, job: Job) -> Record:
    """Titles, class names and the data's name are no part of the key, so they follow the latest request."""
    was_tuned = record.setup.method.tuned and job.setup.method.changed == record.setup.method.changed
    method = job.setup.method.model_copy(update={"tuned": job.setup.method.tuned or was_tuned})
    setup = job.setup.model_copy(update={"method": method, "order_seed": record.setup.order_seed})
    if (setup, job.class_names) == (record.setup, record.class_names):
        return record
    record = record.model_copy(update={"setup": setup, "class_names": job.class_names, "command": job.command})
    write_text(job.folder / folders.CONFIG, job.config_toml)
    record.save(job.folder)
    return record


def _check_model(folder: Path, record: Record) -> None:
    """Reading every model through would slow each command, so only one that changed after its run is read."""
    model = folder / folders.MODEL
    was_touched = model.is_file() and model.stat().st_mtime_ns > (folder / folders.RECORD).stat().st_mtime_ns
    if was_touched and damage(model):
        log.warning(
            "%s is damaged; the run's figures stand, and this rebuilds it: %s",
            model,
            rebuilding_command(folder, record),
        )


def _forget(job: Job) -> None:
    try:
        with FileLock(job.folder / folders.LOCK, timeout=0):
            for name in (folders.RECORD, folders.CHECKPOINT, folders.MODEL):
                (job.folder / name).unlink(missing_ok=True)
            for name in (folders.CODE, folders.BACKBONE_CODE):
                shutil.rmtree(job.folder / name, ignore_errors=True)
    except Timeout:
        raise UsageError(f"--force: another command is running {job.setup.label}") from None
