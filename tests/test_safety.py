"""No lost work, no stuck state and no unsafe default. These go through the commands alone."""

import errno
import json
import os
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

import pytest
import sqlalchemy
import torch
from support import QUICK, arrays, mlflow_client, outcomes, start, wait_until, write_folders, write_npz

import cilbench

MINE = "from cilbench.methods.replay import Replay\nclass Mine(Replay):\n    {}\n"


def command(data, methods="replay"):
    return f"run --methods {methods} --protocol custom_b0_inc3 {QUICK} --data {data}"


def only_run(out="results"):
    (folder,) = Path(out).glob("runs/*/*")
    return folder


def mirrored(out="results"):
    client = mlflow_client(f"sqlite:///{Path(out).absolute()}/mlflow.db")
    return client, client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


@pytest.fixture
def tracked(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")


def test_running_out_of_memory_does_not_count_as_damage(cli, tiny, monkeypatch):
    stop = "import os; os.kill(os.getpid(), 15)"
    Path("mine.py").write_text(MINE.format(f"def loss(self, batch): {stop}; return super().loss(batch)"))
    assert cli(command(tiny, "mine.py:Mine")).status == 143
    saved = (only_run() / "checkpoint.pt").read_bytes()

    def out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch, "load", out_of_memory)
    result = cli(command(tiny, "mine.py:Mine"))
    assert (result.status, "damaged" in result.err, "out of memory" in result.err) == (1, False, True)
    assert (only_run() / "checkpoint.pt").read_bytes() == saved


def test_a_half_made_database_is_mended(cli, tiny, tracked):
    cli(command(tiny), "--tracking-uri", "none")
    # MLflow itself, killed in the middle of a migration.
    script = (
        "import os, mlflow, sqlalchemy\n"
        "@sqlalchemy.event.listens_for(sqlalchemy.Engine, 'before_cursor_execute')\n"
        "def die(connection, cursor, statement, *_):\n"
        "    if 'INSERT INTO _alembic_tmp' in statement: cursor.connection.commit(); os._exit(9)\n"
        "mlflow.MlflowClient('sqlite:///results/mlflow.db').search_experiments()"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 9
    assert cli("sync").status == 0
    assert len(mirrored()[1]) == 1


def test_the_database_appears_whole_or_not_at_all(cli, tiny, tracked):
    cli(command(tiny), "--tracking-uri", "none")
    process = start("sync")
    wait_until(Path("results/mlflow.db").exists)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    with closing(sqlite3.connect("results/mlflow.db")) as database:
        assert database.execute("SELECT name FROM experiments").fetchone() == ("Default",)


def test_a_moved_folder_is_self_contained(cli, tiny, tracked):
    cli(command(tiny))
    Path("results").rename("elsewhere")
    cli(command(tiny), "--out", "elsewhere", "--seeds", 2)
    assert not Path("results").exists()
    client, runs = mirrored("elsewhere")
    assert [[item.path for item in client.list_artifacts(run.info.run_id)] for run in runs] == [["record.json"]] * 2


def test_the_database_lies_in_out_under_sqlalchemy_2_0(cli, tiny, tracked, monkeypatch):
    # Before 2.1, it took a database's path as it stood.
    for name in ("quote", "unquote"):
        monkeypatch.setattr(sqlalchemy.engine.url, name, lambda text, **_: text)
    cli(command(tiny), "--out", "my résultats")
    assert [path.parent.name for path in Path().glob("*/mlflow.db")] == ["my résultats"]


def test_a_damaged_journal_is_named_and_the_rest_are_sent(cli, tiny, tracked):
    cli(command(tiny, "finetune,replay"), "--tracking-uri", "none")
    path = min(Path("results").glob("runs/*/*/metrics.jsonl"))
    path.write_bytes(b"\0\xff{\n[1]\n" + path.read_bytes())
    result = cli("sync")
    assert (result.status, f"{path} is damaged" in result.err) == (0, True)
    assert ["accuracy" in run.data.metrics for run in mirrored()[1]] == [True, True]


def test_a_damaged_model_is_named_with_the_command_that_rebuilds_it(cli, tiny, tracked):
    Path("mine.py").write_text(MINE.format("pass"))
    cli(command(tiny, "mine.py:Mine"))
    before, model = outcomes("results"), only_run() / "model.pt"
    model.write_bytes(model.read_bytes()[:9999] + b"flip" + model.read_bytes()[10003:])
    with pytest.raises(cilbench.UsageError, match="--force"):
        cilbench.load(only_run())
    advice = cli(command(tiny, "mine.py:Mine")).err.partition("rebuilds it: cilbench run")[2].splitlines()[0]
    Path("mine.py").write_text(MINE.format("edited = True"))
    assert cli("run --device cpu", *shlex.split(advice)).status == 0
    assert outcomes("results") == before
    assert len(mirrored()[1]) == 1


def test_two_datasets_under_one_protocol_keep_both_tables(cli, tiny):
    for data in (tiny, write_npz("other.npz", [5] * 6), tiny, "other.npz"):
        cli(command(data))
    tables = [json.loads(path.read_text()) for path in Path("results/tables").glob("*.json")]
    assert len(tables) == len({table[0]["data"] for table in tables}) == 2


def test_a_copied_run_executes_its_own_code_and_only_on_request(cli):
    write_folders("data", arrays([4] * 3))
    Path("author").mkdir()
    Path("author/helper.py").write_text("open('ran', 'w').close()")
    Path("author/mine.py").write_text("import helper\n" + MINE.format("pass"))
    cli(command("data", "author/mine.py:Mine"))
    shutil.copytree(only_run(), "copy")
    shutil.rmtree("author")
    Path("ran").unlink()
    refused = cli("predict copy data/test")
    assert (refused.status, "--trust-code" in refused.err, Path("ran").exists()) == (2, True, False)
    trusted = cli("predict copy data/test --trust-code --top 1 --format json")
    assert (len(trusted.rows), trusted.err) == (9, "")


def test_a_model_file_cannot_name_code_to_run(cli, tiny):
    cli(command(tiny, "icarl"))
    Path("planted.py").write_text("open('ran', 'w').close()\nfrom cilbench.methods.icarl import Icarl")
    model = only_run() / "model.pt"
    torch.save(torch.load(model) | {"reference": "planted.py:Icarl"}, model)
    assert cilbench.load(only_run()).class_names
    assert not Path("ran").exists()


@pytest.mark.parametrize("uri", ["bob:secret@127.0.0.1:1", "bob:secret@localhost:1/x", "htp://bob:secret@127.0.0.1:1"])
def test_a_password_is_never_printed(cli, tiny, uri):
    cli(command(tiny))
    for result in (cli(command(tiny), "--tracking-uri", uri), cli("sync --tracking-uri", uri)):
        assert "secret" not in result.out + result.err
    assert not [path for path in Path().rglob("*") if "secret" in unquote(str(path))]


@pytest.mark.parametrize("executor", ["slurm", "ray"])
def test_a_cluster_is_not_given_cpu_jobs_by_default(cli, tiny, executor, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("PATH", "")  # whatever happens, nothing is submitted
    result = cli(command(tiny), "--device", "auto", "--executor", executor)
    assert (result.status, len(result.err.splitlines()), "pass --device" in result.err) == (2, 1, True)


@pytest.mark.parametrize(
    ("cuda", "mps", "why"), [(None, False, "without CUDA"), ("13.0", False, "driver"), (None, True, "Apple")]
)
def test_a_cpu_run_says_why_at_the_start(cli, tiny, monkeypatch, cuda, mps, why):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    first = cli(command(tiny, "finetune"), "--device", "auto").err.splitlines()[0]
    assert first.startswith("training in float32 on the CPU, since")
    assert why in first


def test_a_worker_whose_gpu_lacks_bf16_refuses(cli, tiny, monkeypatch):
    class Cluster:
        """Runs each job here, on what passes for an old GPU."""

        folder = job_id = "0"

        def __init__(self, *_, **__):
            self.update_parameters = lambda **_: None

        def map_array(self, function, jobs):
            self.outcome = function(*jobs)
            return [self]

    monkeypatch.setattr("submitit.SlurmExecutor", Cluster)
    monkeypatch.setattr("submitit.Job.result", lambda handle: handle.outcome)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "V100")
    result = cli(command(tiny), "--executor", "slurm", "--device", "cuda")
    assert (result.status, "(V100) has no bf16: pass --precision float32" in result.err) == (1, True)


CALLER = """
import ctypes, json, os, re, sys, torch, cilbench
calls, load = [], ctypes.CDLL
class Watched(load):
    def __getattr__(self, name):
        calls.append(name)
        return super().__getattr__(name)
ctypes.CDLL = Watched
torch.set_num_threads = calls.append
def state():
    mlflows = {name for name in os.environ if name.startswith("MLFLOW")}
    return torch.get_num_threads(), torch.get_rng_state().tolist(), mlflows, sys.path.copy()
before = state()
cilbench.run("mine.py:Mine", "digits_b8_inc2", epochs_scale=0.01, device="cpu", tracking_uri="sqlite:///m.db")
print(json.dumps([state() == before, [call for call in calls if call == "mallopt" or isinstance(call, int)]]))
"""


def test_the_callers_process_is_as_it_was():
    Path("mine.py").write_text(MINE.format("pass"))
    assert json.loads(subprocess.check_output([sys.executable, "-P", "-c", CALLER])) == [True, []]


def test_experiments_take_a_prefix(cli, tiny, tracked):
    cli(command(tiny), "--experiment-prefix", "/Users/me/")
    cli("sync --experiment-prefix /Users/me/")
    assert {experiment.name for experiment in mirrored()[0].search_experiments()} == {
        "Default",
        "/Users/me/custom_b0_inc3",
    }


def test_what_the_user_deleted_in_mlflow_stays_deleted(cli, tiny, tracked):
    cli(command(tiny), "--seeds", "1,2")
    client, runs = mirrored()
    client.delete_run(runs[0].info.run_id)
    cli("sync")
    assert len(mirrored()[1]) == 1
    client.delete_experiment(runs[0].info.experiment_id)
    cli(command(tiny), "--seeds", "1,2,3")
    assert [run.info.run_name for run in mirrored()[1]] == ["replay seed 3"]


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setenv("CILBENCH_CACHE", "cache")
    return Path("cache").absolute()


def test_empty_files_in_the_cache_are_made_again(cli, cache):
    cli(command(write_folders("data", arrays([4] * 3))))
    for path in filter(Path.is_file, cache.rglob("*")):
        path.write_text("")
    assert cli(command("data"), "--seeds", 2).status == 0


def refuse_writes(monkeypatch, cache, number):
    """As root, permissions would not."""

    def guarded(function, writes):
        def call(path, *arguments, **options):
            if Path(path).absolute().is_relative_to(cache) and writes(path, *arguments):
                raise OSError(number, os.strerror(number))
            return function(path, *arguments, **options)

        return call

    monkeypatch.setattr(os, "open", guarded(os.open, lambda _, flags, *__: flags & (os.O_WRONLY | os.O_RDWR)))
    monkeypatch.setattr(Path, "open", guarded(Path.open, lambda _, mode="r", *__: "w" in mode))


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_cache_that_cannot_be_written_is_named_and_a_filled_one_works(cli, cache, tiny, monkeypatch, number):
    cli(command(write_folders("data", arrays([4] * 3))))
    refuse_writes(monkeypatch, cache, number)
    assert cli(command("data"), "--seeds", 2).status == 0
    (line,) = cli(command(tiny)).err.splitlines()
    assert str(cache) in line
    assert os.strerror(number) in line


@pytest.mark.parametrize("member", ["loss(self, batch)", "grow(self, task)"])
def test_a_bug_in_an_outside_method_is_given_its_place(cli, tiny, member):
    Path("mine.py").write_text(MINE.format(f"def {member}:\n        return self.head(self.head.weight.new_ones(2, 7))"))
    result = cli(command(tiny, "mine.py:Mine"))
    assert f"{Path('mine.py').resolve()}, line 4" in result.err
    assert "Traceback" not in result.err
