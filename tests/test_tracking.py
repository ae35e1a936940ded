import json
import os
import shlex
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support import QUICK, mlflow_client, start, wait_until

from cilbench.records.record import finished_records
from cilbench.reporting import mlflow_sync
from cilbench.reporting.mlflow_sync import Tracking


def command(tiny, methods="create,fecam"):
    return f"run --methods {methods} --protocol custom_b0_inc2 {QUICK} --data {tiny}"


def runs_in(uri):
    client = mlflow_client(uri)
    experiment = client.get_experiment_by_name("custom_b0_inc2")
    return client, client.search_runs([experiment.experiment_id]) if experiment else []


def assert_mirrored(uri, out=Path("results")):
    client, runs = runs_in(uri)
    records = finished_records(out)
    assert sorted(run.data.tags["cilbench.key"] for run in runs) == sorted(record.setup.key for record in records)
    for record in records:
        (run,) = (run for run in runs if run.data.tags["cilbench.key"] == record.setup.key)
        metrics, run_id = run.data.metrics, run.info.run_id
        assert (run.info.status, run.data.params["method"]) == ("FINISHED", record.setup.method.name)
        assert (metrics["last"], metrics["avg"]) == (record.summary.last, record.summary.avg)
        assert metrics["params"] == record.footprint.params
        history = sorted(client.get_metric_history(run_id, "accuracy"), key=lambda point: point.step)
        assert [point.value for point in history] == [accuracy.top1 for accuracy in record.curve]
        assert len(client.get_metric_history(run_id, "loss/base/ce")) == record.tasks[0].stages[0].epochs
        stored = json.loads(Path(client.download_artifacts(run_id, "record.json", ".")).read_text())
        assert stored["summary"]["avg"] == record.summary.avg


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def mlflow_server(port):
    def is_up():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=1).status == 200

    words = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", "sqlite:///server.db", "--workers", "1"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_TRACKING_URI": ""}
    server = subprocess.Popen(
        [*words, "--host", "127.0.0.1", "--port", str(port)], env=environment, start_new_session=True
    )
    try:
        wait_until(is_up)
        yield
    finally:
        os.killpg(server.pid, 9)
        server.wait()


def test_the_default_store(cli, tiny, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    out = Path("my résults 100%")
    result = cli(command(tiny), "--out", out)
    uri = Tracking.of(None, out).uri
    assert f"mlflow ui --backend-store-uri {shlex.quote(uri)}" in result.err
    assert (out / "mlflow.db").is_file()
    assert list(Path().iterdir()) == [out]
    cli(command(tiny), "--out", out)
    assert cli("sync --out", out).status == 0
    assert_mirrored(uri, out)

    cli(command(tiny).replace("run", "study stability", 1), "--out", out)
    client, runs = runs_in(uri)
    (study,) = (run for run in runs if run.info.run_name == "stability study")
    assert {"table.tex", "custom_b0_inc2-stability.png"} <= {
        item.path for item in client.list_artifacts(study.info.run_id)
    }


def test_the_option_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///env.db")
    assert [(found := Tracking.of(given, Path())) and found.uri for given in (None, "sqlite:///own.db", "none")] == [
        "sqlite:///env.db",
        "sqlite:///own.db",
        None,
    ]


@pytest.mark.parametrize(("given", "expected"), [({}, "True"), ({"MLFLOW_DISABLE_TELEMETRY": "false"}, "False")])
def test_telemetry_is_off_unless_asked_for(given, expected):
    code = "from cilbench.reporting.mlflow_writer import mlflow_settings\nwith mlflow_settings():\n"
    code += "    import mlflow; print(mlflow.environment_variables.MLFLOW_DISABLE_TELEMETRY.get())"
    # DO_NOT_TRACK keeps this test itself silent whatever the setting under test is.
    environment = {name: value for name, value in os.environ.items() if "MLFLOW" not in name} | {"DO_NOT_TRACK": "true"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment | given, text=True).strip() == expected


def test_a_server_that_is_down_costs_nothing_and_learns_no_secret(cli, tiny):
    uri = f"http://alice:hunter%402@127.0.0.1:{free_port()}"
    result, again = cli(command(tiny), "--tracking-uri", uri), cli("sync --tracking-uri", uri)
    cli("report")
    assert (result.status, again.status) == (0, 1)
    assert "cilbench sync" in result.err
    written = b"".join(path.read_bytes() for path in Path("results").rglob("*") if path.is_file())
    for secret in ("alice", "hunter"):
        assert secret not in result.out + result.err + again.err
        assert secret.encode() not in written


def test_a_server_that_never_answers_is_given_up_on(cli, tiny, monkeypatch):
    monkeypatch.setattr(mlflow_sync, "_PATIENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = cli(command(tiny), "--tracking-uri", f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert (result.status, len(finished_records(Path("results")))) == (0, 2)
    assert "MLflow is behind" in result.err


def test_a_real_server_stopped_and_restarted_in_mid_run(cli, tiny):
    # The method holds its second task back until the test lets it go on.
    Path("slow.py").write_text(
        "import os, time\nfrom cilbench.methods.replay import Replay\n"
        "class Slow(Replay):\n    def loss(self, batch):\n"
        "        while not os.path.exists(f'go{self.task.index}'): time.sleep(0.05)\n"
        "        return super().loss(batch)\n"
    )
    port = free_port()
    uri = f"http://127.0.0.1:{port}"
    with mlflow_server(port):
        process = start(command(tiny, "slow.py:Slow,fecam"), "--tracking-uri", uri)
        wait_until(lambda: any("accuracy" in run.data.metrics for run in runs_in(uri)[1]))
    Path("go1").touch()
    assert any("cannot write to MLflow" in line for line in process.stderr)
    with mlflow_server(port):
        Path("go2").touch()
        process.communicate()
        assert (process.returncode, cli("sync --tracking-uri", uri).status) == (0, 0)
        assert_mirrored(uri)
