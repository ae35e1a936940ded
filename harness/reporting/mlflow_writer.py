"""Copies runs and studies from disk into MLflow. Doing it again adds only what is missing."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import Field

from cilbench.protocols.memory import MB
from cilbench.protocols.values import Value, digest, flatten
from cilbench.records import folders
from cilbench.records.journal import read_journal
from cilbench.records.record import Record, read_record
from cilbench.records.study import STUDY_FILE, Study, read_study
from cilbench.reporting.mlflow_database import ARTIFACTS_FOLDER, KEY_TAG, database_of, follow_move, make_whole

_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # The files on disk are the queue, so the client need not retry for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}
_OPENS_AS_MODEL_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
_STATUS = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED"}
_LINES, _STATE, _LABELS = "cilbench.journal_lines", "cilbench.state", "cilbench.labels"


@contextmanager
def mlflow_settings() -> Iterator[None]:
    """MLflow takes these only from the environment, some on import. The caller's own MLflow must not inherit them."""
    added = {name: value for name, value in _ENVIRONMENT.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


class Removal(Value):
    """A run that is gone from the disk, and that MLflow has yet to be told about."""

    experiment: str
    key: str = Field(pattern="^[0-9a-f]+$")
    started: str

    @classmethod
    def of(cls, record: Record) -> "Removal":
        return cls(experiment=_experiment_of(record), key=record.setup.key, started=record.started)


class Writer:
    """To be used under `mlflow_settings`."""

    def __init__(self, uri: str, out: Path, prefix: str) -> None:
        import mlflow

        self.mlflow, self.uri, self.out, self.prefix = mlflow, uri, out, prefix
        self.database = database_of(uri)
        self.client: Any = None
        self._mirrored: dict[Path, object] = {}

    def upload(self, folder: Path) -> None:
        """Bring MLflow up to date with a run's or a study's folder."""
        names = (folders.RECORD, folders.JOURNAL, STUDY_FILE)
        stamp = [(folder / name).stat().st_mtime_ns for name in names if (folder / name).is_file()]
        if not stamp or self._mirrored.get(folder) == stamp:
            return
        with self._connected():
            if (folder / STUDY_FILE).is_file():
                self._upload_study(folder, read_study(folder))
            elif record := read_record(folder):
                self._upload_run(folder, record)
        self._mirrored[folder] = stamp

    def delete(self, removal: Removal) -> None:
        if self.database and not self.database.is_file():
            return
        with self._connected():
            experiment = self.client.get_experiment_by_name(self.prefix + removal.experiment)
            for run in self._search(experiment, f"tags.`{KEY_TAG}` = '{removal.key}'") if experiment else ():
                is_that_attempt = run.data.tags.get(_STATE, removal.started).endswith(removal.started)
                if is_that_attempt and "deleted" not in (run.info.lifecycle_stage, experiment.lifecycle_stage):
                    self.client.delete_run(run.info.run_id)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        folder = self.database.parent if self.database else self.out
        with FileLock(folder / "mlflow.lock"):  # one writer, however many commands share the folder
            if self.client is None:
                if self.database:
                    make_whole(self.database, self._initialise)
                    follow_move(self.database)
                self.client = self.mlflow.MlflowClient(self.uri)
            yield

    def _initialise(self, uri: str) -> None:
        logger = logging.getLogger("mlflow")
        level = logger.level
        logger.setLevel(logging.WARNING)
        try:
            self.mlflow.MlflowClient(uri).search_experiments()
        finally:
            logger.setLevel(level)

    def _upload_run(self, folder: Path, record: Record) -> None:
        entities, setup = self.mlflow.entities, record.setup
        run = self._run(_experiment_of(record), f"{setup.method.name} seed {setup.seed}", setup.key, record.started)
        if run is None:
            return
        run_id, tags, state = run.info.run_id, run.data.tags, f"{record.status} {record.started}"
        labels = digest(setup.method.title, setup.data.name, record.class_names)[:12]
        if tags.get(_STATE) == state and tags.get(_LABELS, labels) == labels and record.status != "running":
            return
        sent = int(tags.get(_LINES, 0))
        lines = read_journal(folder)[sent:]
        # Each point carries its own time, so a batch that is sent twice is stored once.
        points = [
            (name, value, int(1000 * line["time"]), line["step"])
            for line in lines
            for name, value in line["metrics"].items()
        ]
        ended = int(1000 * (folder / folders.RECORD).stat().st_mtime)
        final = {name: value for name, value in _final_metrics(record).items() if name not in run.data.metrics}
        points += [(name, value, ended, 0) for name, value in final.items() if value is not None]
        params = {name: value for name, value in _params(record).items() if _safe(name) not in run.data.params}
        self.client.log_batch(
            run_id,
            metrics=[entities.Metric(_safe(name), value, moment, step) for name, value, moment, step in points],
            params=[entities.Param(_safe(name), str(value)) for name, value in params.items()],
        )
        self.client.set_tag(run_id, _LINES, sent + len(lines))
        if record.status != "running":
            self.client.log_artifact(run_id, str(folder / folders.RECORD))
            self.client.set_terminated(run_id, _STATUS[record.status], ended)
        elif tags.get(_STATE) == state:
            return
        else:
            self.client.update_run(run_id, status=_STATUS[record.status])
        for name, value in {"mlflow.note.content": record.error or "", _LABELS: labels, _STATE: state}.items():
            self.client.set_tag(run_id, name, value)

    def _upload_study(self, folder: Path, study: Study | None) -> None:
        run = study and self._run(study.protocol, f"{study.kind} study", study.key, None)
        if run and run.info.status != "FINISHED":
            self.client.log_artifacts(run.info.run_id, str(folder))
            self.client.set_terminated(run.info.run_id)

    def _run(self, experiment_name: str, name: str, key: str, started: str | None) -> Any:
        """MLflow's run for this attempt at that key, or None if the user has deleted it."""
        experiment = self.client.get_experiment_by_name(self.prefix + experiment_name)
        for run in self._search(experiment, f"tags.`{KEY_TAG}` = '{key}'") if experiment else ():
            is_deleted = "deleted" in (run.info.lifecycle_stage, experiment.lifecycle_stage)
            if started is None or run.data.tags.get(_STATE, started).endswith(started):
                return None if is_deleted else run
            if not is_deleted:  # it has been trained again from the start
                self.client.delete_run(run.info.run_id)
        start = started and int(1000 * datetime.fromisoformat(started).timestamp())
        tags = {KEY_TAG: key, _STATE: f"new {started}"}
        return self.client.create_run(self._usable(experiment, experiment_name), start, tags, name)

    def _usable(self, experiment: Any, name: str) -> str:
        if experiment is None:
            # Without a server MLflow would put artifacts in whatever folder the command ran from.
            artifacts = self.database and (self.database.parent / ARTIFACTS_FOLDER).as_uri()
            return self.client.create_experiment(self.prefix + name, artifacts, _OPENS_AS_MODEL_TRAINING)
        if experiment.lifecycle_stage == "deleted":  # MLflow keeps its name taken, and restores its runs with it
            self.client.restore_experiment(experiment.experiment_id)
            for run in self._search(experiment):
                self.client.delete_run(run.info.run_id)
        return experiment.experiment_id

    def _search(self, experiment: Any, condition: str = "") -> list[Any]:
        """Deleted runs too."""
        everything = self.mlflow.entities.ViewType.ALL
        page = self.client.search_runs([experiment.experiment_id], condition, everything)
        runs = list(page)
        while page.token:
            page = self.client.search_runs([experiment.experiment_id], condition, everything, page_token=page.token)
            runs += page
        return runs


def _experiment_of(record: Record) -> str:
    return record.setup.protocol.name + " (validation)" * record.setup.data.validation


def _params(record: Record) -> dict[str, Any]:
    setup = record.setup
    return {
        "method": setup.method.name,
        "protocol": setup.protocol.name,
        "seed": setup.seed,
        "order_seed": setup.class_order_seed,
        "backbone": setup.protocol.backbone,
        "augment": setup.protocol.augment,
        "exemplars": setup.protocol.exemplars,
        "epochs_scale": setup.epochs_scale,
        "precision": setup.precision,
        "recipe": setup.method.source,
        "code": setup.method.code,
        **{
            f"commit.{name}": each.id + " and uncommitted changes" * each.uncommitted
            for name, each in record.commits.items()
        },
        **flatten({"data": setup.data.model_dump(), setup.method.name: setup.method.settings}),
    }


def _final_metrics(record: Record) -> dict[str, float | None]:
    if record.summary is None:
        return {}
    held = record.footprint
    sizes = {f"{part}_mb": getattr(held, f"{part}_bytes") / MB for part in ("model", "exemplar", "statistic", "total")}
    return (
        record.summary.model_dump() | sizes | {"params": held.params, "seconds": record.seconds, "flops": record.flops}
    )


def _safe(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
