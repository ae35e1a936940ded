"""Copies runs and studies from disk into MLflow. Doing it again adds only what is missing."""

import logging
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from cilbench.protocols.memory import MB
from cilbench.protocols.values import flatten
from cilbench.reporting.journal import JOURNAL_FILE, read_journal
from cilbench.reporting.records import RECORD_FILE, Record, read_record
from cilbench.reporting.study_files import STUDY_FILE, Study, read_study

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
_KEY, _LINES, _STATE = "cilbench.key", "cilbench.journal_lines", "cilbench.state"


def import_mlflow() -> Any:
    """MLflow reads its environment on import, so that must come second."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    return mlflow


class Mirror:
    def __init__(self, uri: str, out: Path) -> None:
        self.mlflow, self.uri, self.out = import_mlflow(), uri, out
        self.client: Any = None
        self._mirrored: dict[Path, object] = {}

    def upload(self, folder: Path) -> None:
        """Bring MLflow up to date with a run's or a study's folder."""
        names = (RECORD_FILE, JOURNAL_FILE, STUDY_FILE)
        stamp = [(folder / name).stat().st_mtime_ns for name in names if (folder / name).is_file()]
        if not stamp or self._mirrored.get(folder) == stamp:
            return
        with FileLock(self.out / "mlflow.lock"):  # one writer, however many commands share the folder
            self.client = self.client or self.mlflow.MlflowClient(self.uri)
            if (folder / STUDY_FILE).is_file():
                self._upload_study(folder, read_study(folder))
            elif record := read_record(folder):
                self._upload_run(folder, record)
        self._mirrored[folder] = stamp

    def _upload_run(self, folder: Path, record: Record) -> None:
        entities, setup = self.mlflow.entities, record.setup
        started = int(1000 * datetime.fromisoformat(record.started).timestamp())
        run = self._run(
            setup.protocol.name + " (validation)" * setup.data.validation,
            f"{setup.method.name} seed {setup.seed}",
            setup.key,
            started,
        )
        run_id, tags, state = run.info.run_id, run.data.tags, f"{record.status} {record.started}"
        if tags.get(_STATE) == state and record.status != "running":
            return
        sent = int(tags.get(_LINES, 0))
        lines = read_journal(folder, skip=sent)
        # Each point carries its own time, so a batch that is sent twice is stored once.
        points = [
            (name, value, int(1000 * line["time"]), line["step"])
            for line in lines
            for name, value in line["metrics"].items()
        ]
        ended = int(1000 * (folder / RECORD_FILE).stat().st_mtime)
        points += [(name, value, ended, 0) for name, value in _final_metrics(record).items() if value is not None]
        params = {name: value for name, value in _params(record).items() if _safe(name) not in run.data.params}
        self.client.log_batch(
            run_id,
            metrics=[entities.Metric(_safe(name), value, moment, step) for name, value, moment, step in points],
            params=[entities.Param(_safe(name), str(value)) for name, value in params.items()],
        )
        self.client.set_tag(run_id, _LINES, sent + len(lines))
        if tags.get(_STATE) == state:
            return
        if record.status == "running":
            self.client.update_run(run_id, status=_STATUS[record.status])
        else:
            self.client.log_artifact(run_id, str(folder / RECORD_FILE))
            self.client.set_terminated(run_id, _STATUS[record.status], ended)
        self.client.set_tag(run_id, "mlflow.note.content", record.error or "")
        self.client.set_tag(run_id, _STATE, state)

    def _upload_study(self, folder: Path, study: Study | None) -> None:
        if study is None:
            return
        run = self._run(study.protocol, f"{study.kind} study", study.key, None)
        if run.info.status != "FINISHED":
            self.client.log_artifacts(run.info.run_id, str(folder))
            self.client.set_terminated(run.info.run_id)

    def _run(self, experiment_name: str, name: str, key: str, started: int | None) -> Any:
        experiment = self.client.get_experiment_by_name(experiment_name)
        if experiment is None:
            # Without a server MLflow would put artifacts in whatever folder the command ran from.
            artifacts = (self.out / "mlartifacts").as_uri() if self.uri.startswith("sqlite") else None
            experiment_id = self.client.create_experiment(experiment_name, artifacts, _OPENS_AS_MODEL_TRAINING)
        else:
            experiment_id = experiment.experiment_id
            if experiment.lifecycle_stage == "deleted":  # MLflow keeps its name taken
                self.client.restore_experiment(experiment_id)
        found = self.client.search_runs([experiment_id], f"tags.`{_KEY}` = '{key}'", max_results=1)
        return found[0] if found else self.client.create_run(experiment_id, started, {_KEY: key}, name)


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
        **flatten({"data": setup.data.model_dump(), setup.method.name: setup.method.settings}),
    }


def _final_metrics(record: Record) -> dict[str, float | None]:
    if record.summary is None:
        return {}
    held = record.footprint
    sizes = {f"{part}_mb": getattr(held, f"{part}_bytes") / MB for part in ("model", "exemplar", "statistic", "total")}
    return record.summary.model_dump() | sizes | {"params": held.params, "seconds": record.seconds}


def _safe(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
