import subprocess
import sys
from pathlib import Path

import pytest
from support import METHODS, QUICK, ROOT, outcomes

from cilbench.planning.options import declared_options, flag
from cilbench.records.record import finished_records

RUN = "run --methods create --protocol digits_b0_inc2"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --methods craete --protocol digits_b0_inc2", "unknown method 'craete'; did you mean 'create'?"),
        ("run --methods create --protocol cub_b0_in20", "did you mean 'cub_b0_inc20'?"),
        ("run --methods create --protocol cfar100_b0_inc10", "did you mean 'cifar100'?"),
        ("run --methods create --protocol digits_b20_inc2", "the data has 10 classes"),
        ("run --methods create --protocol digits_b0_inc0", "at least 1"),
        ("run --methods create --protocol custom_b0_inc2", "needs --data"),
        ("run --methods create --protocol imagenet100_b0_inc10", "needs --data"),
        ("run --methods create --protocol cub_b0_inc20 --data nowhere", "no such data path: nowhere"),
        ("run --methods mine.py:Mine --protocol digits_b0_inc2", "no such method file"),
        ("run --protocol digits_b0_inc2", "--methods: Field required"),
        (f"{RUN} --set create.bta=4", "did you mean 'create.beta'?"),
        (f"{RUN} --set create.base.lr=fast", "create.base.lr = 'fast'"),
        (f"{RUN} --set create.beta=nan", "finite"),
        (f"{RUN} --set beef.tau=2", "no method in this run"),
        (f"{RUN} --set beta=2", "did you mean 'create.beta'?"),
        (f"{RUN} --set create.beta", "NAME=VALUE"),
        (f"{RUN} --backbone resnet81", "unknown backbone"),
        (f"{RUN} --epc 3 --memory-total 50", "give one"),
        (f"{RUN} --epc 0", "--epc = '0'"),
        (f"{RUN} --memory-total 9", "less than one exemplar"),
        (f"{RUN} --budget-mb 0.1", "create does not fit in 0.1 MB: it needs 0.443 MB"),
        (f"{RUN} --budget-mb 1e305", "--budget-mb = '1e305'"),
        (f"{RUN} --set create.latent={10**20}", "create cannot be built with these settings"),
        (f"{RUN} --epochs-scale -1", "--epochs-scale"),
        (f"{RUN} --seeds 1,x", "--seeds = 'x'"),
        (f"{RUN} --seeds {','.join(map(str, range(10_001)))}", "the limit is 10,000"),
        (f"{RUN} --config none.toml", "cannot read the config file"),
        (f"{RUN} --method beef", "--methods"),
        ("table", "no finished runs"),
        ("table --published --columns lats", "did you mean 'last'?"),
        ("list beaf", "did you mean 'beef'?"),
        ("study budget --methods create --protocol digits_b0_inc2", "either --mb"),
    ],
    ids=lambda text: text[:70],
)
def test_a_mistake_gets_one_line_and_status_2(cli, command, message):
    result = cli(command)
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert message in result.err
    assert not Path("results").exists()


@pytest.mark.parametrize(("protocol", "parameters"), [("cub_b0_inc20", "17,730,112"), ("cub_b100_inc20", "17,722,432")])
def test_dry_run(cli, protocol, parameters):
    assert f"{parameters} parameters" in cli(f"run --methods create --protocol {protocol} --dry-run").out
    assert not Path("results").exists()


def test_list(cli):
    everything = cli("list").out
    assert all(name in everything for name in [*METHODS, "cub-official", "cifar100_b50_inc10", "resnet32"])
    settings = {
        row["setting"]: row["default"] for row in cli("list create --protocol cifar100_b0_inc10 --format json").rows
    }
    assert (settings["create.beta"], settings["create.lambda"], settings["create.learn.epochs"]) == (4, 1, 120)


def test_a_record_repeats_its_run(cli, tiny):
    changes = "--set create.beta=3 --set create.learn.milestones=1,2 --set create.slow_from_task=none"
    result = cli(
        f"run --methods create --protocol custom_b4_inc2 {QUICK} --epc 2 --seeds 5 --order-seed 7 {changes} --data",
        tiny,
    )
    assert "LaTeX:  results/tables/custom_b4_inc2.tex" in result.err
    (record,) = finished_records(Path("results"))
    assert record.setup.method.changed == {"beta": 3, "learn.milestones": [1, 2], "slow_from_task": None}
    config = record.setup.folder(Path("results")) / "config.toml"
    cli("run --device cpu --out from-file --config", config)
    cli(record.command.removeprefix("cilbench"), "--device", "cpu", "--out", "from-command")
    assert outcomes("results") == outcomes("from-file") == outcomes("from-command")


def test_options_win_over_the_config_file(cli, tiny):
    Path("study").mkdir()
    Path("study/data.npz").write_bytes(tiny.read_bytes())
    text = 'methods = "create"\nprotocol = "custom_b0_inc3"\ndata = "data.npz"\nmemory-total = 12\n'
    text += "[set.create]\nlatent = 1\n"
    Path("study/grid.toml").write_text("\ufeff" + text.replace("\n", "\r\n"), newline="")
    (row,) = cli("memory --config study/grid.toml --epc 1 --set create.beta=1 --format json").rows
    assert (row["exemplars"], row["params"] - row["backbone_params"]) == (6, 6 * 2 * 512)
    Path("study/grid.toml").write_text("sedes = 1\n" + text)
    assert "did you mean 'seeds'?" in cli("run --config study/grid.toml").err


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["table", "--published"], ["remove", "--help"]])
def test_reading_commands_do_not_import_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "cilbench", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "click" in imported
    assert not imported & {"torch", "mlflow", "pandas", "matplotlib"}


def test_help_and_the_manual_show_every_option(cli):
    shown, manual = cli("run --help").out, (ROOT / "docs/commands.md").read_text()
    assert [name for name in map(flag, declared_options()) if name not in shown or f"`{name}" not in manual] == []
    assert "<bool>" not in shown + cli("--help").out
