import json
import shutil
from pathlib import Path

import pytest
from support import ROOT, outcomes

PAPER = """\
title = "Ours & theirs"
data = "tiny.npz"
backbone = "resnet8"
epochs_scale = 0.01
protocol = "custom_b0_inc3"
[set.create]
beta = 3

[[table]]
name = "main"
caption = "100% of $x_1$."
protocol = ["custom_b0_inc3", "custom_b4_inc2"]
rows = ["replay", { method = "create", epc = 2, title = "Ours {few} β" }, "mine.py:Mine"]
rename = { replay = "ER" }
columns = ["avg", "mb"]
quoted = "others.csv"

[[table]]
name = "exemplars"
study = "epc"
methods = ["create", "fecam"]
epc = [4, 2]

[[table]]
name = "budget"
study = "budget"
methods = "replay"
mb = [0.29, 0.3]

[[table]]
name = "ablation"
study = "ablation"
methods = "create"
epc = 2
vary = { create.lambda = [0, 0.025] }

[[figure]]
name = "confusion"
kind = "confusion"
label = "fig:mine"
methods = "replay,fecam"
"""


@pytest.fixture(autouse=True)
def _written(tiny):
    Path("draft").mkdir()
    shutil.copy(tiny, "draft/tiny.npz")
    Path("draft/mine.py").write_text("from cilbench.methods.replay import Replay\nclass Mine(Replay): pass")
    Path("draft/others.csv").write_text("method,protocol,avg\nTheirs,custom_b4_inc2,12.5")
    Path("draft/ours.toml").write_text("\ufeff" + PAPER.replace("\n", "\r\n"), newline="")


def test_a_paper_trains_what_it_lists_once_and_writes_every_part(cli):
    listed = cli("paper draft/ours.toml --dry-run --format json").rows
    assert not Path("results").exists()
    result = cli("paper draft/ours.toml --device cpu")
    assert result.status == 0, result.err
    assert len(outcomes("results")) == len(listed) == 11
    folder = Path("results/papers/ours")
    expected = {"main.tex", "main.tabular.tex", "budget.tex", "confusion.tex", "confusion.2.pdf", "paper.tex"}
    assert expected | ({"paper.pdf"} if shutil.which("pdflatex") else set()) <= {path.name for path in folder.iterdir()}
    main = (folder / "main.tex").read_text()
    rows = [line.partition(" & ")[0] for line in main.partition(r"\midrule")[2].splitlines() if " & " in line]
    assert rows == ["ER", r"Ours \{few\} $\beta$", "Mine", r"Theirs$^\dagger$"]
    assert r"\caption{100\% of \$x\_1\$. One seed." in main
    assert r"\label{fig:mine}" in (folder / "confusion.tex").read_text()

    again = cli("paper draft/ours.toml --device cpu")
    assert ("11 of 11 runs are already finished" in again.err, "task 1/" in again.err) == (True, False)
    # It is built on the other commands: they find its runs, and give its figures.
    options = "--protocol custom_b0_inc3 --data draft/tiny.npz --backbone resnet8 --epochs-scale 0.01 --device cpu"
    study = cli(f"study epc --methods create,fecam --epc 4,2 --set create.beta=3 {options} --format csv")
    assert (study.out, len(outcomes("results"))) == ((folder / "exemplars.csv").read_text(), 11)


def test_two_rows_of_the_same_run_both_appear(cli):
    rows = '[{ method = "replay", title = "Baseline" }, { method = "replay", epc = 20, title = "20" }, "mine.py:Mine"]'
    table = f'[[table]]\nname = "t"\nrows = {rows}\nversus = "mine.py:Mine"\nrename = {{ "mine.py:Mine" = "Ours" }}'
    Path("draft/ours.toml").write_text(PAPER.partition("[set")[0] + table)
    cli("paper draft/ours.toml --device cpu")
    assert [row["label"] for row in json.loads(Path("results/papers/ours/t.json").read_text())] == [
        "Baseline",
        "20",
        "Ours",
    ]


def test_a_failed_run_leaves_no_table_with_a_row_missing(cli):
    Path("draft/mine.py").write_text(
        "from cilbench.methods.replay import Replay\nclass Mine(Replay):\n def loss(s, b): 1 / 0"
    )
    assert cli("paper draft/ours.toml --device cpu").status == 1
    assert not Path("results/papers").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs_scale = 0.01", "epochs_scale = 0", "line 4: epochs_scale = 0"),
        ("backbone =", "bakbone =", "line 3: unknown key 'bakbone'; did you mean 'backbone'?"),
        ("caption =", "captoin =", "line 11, table 1: unknown key 'captoin'; did you mean 'caption'?"),
        ('["replay", {', '["repaly", {', "line 13, table 1: unknown method 'repaly'"),
        ("epc = 2, title", "ecp = 2, title", "line 13, table 1: unknown key 'ecp'"),
        ("{ replay =", "{ icarl =", "line 14, table 1: unknown method to rename 'icarl'"),
        ('"avg", "mb"', '"avg", "mbs"', "line 15, table 1: unknown column 'mbs'"),
        ("Ours {few} β", "ER", "line 13, table 1: two rows have the title 'ER'"),
        ('"mine.py:Mine"]', '"create"]\nversus = "create"', "line 14, table 1: versus needs one row"),
        ("others.csv", "gone.csv", "table 1: cannot read draft/gone.csv"),
        ("epc = [4, 2]", "epc = [4, 0]", "line 22, table 2: epc = 0"),
        ('name = "budget"', 'name = "main"', "line 25, table 3: the name 'main' is taken"),
        ('name = "budget"', 'name = "../up"', "line 25, table 3: name = '../up'"),
        ('study = "budget"', "", "line 28, table 3: 'mb' needs study"),
        ("create.lambda", "create.lamda", "line 35, table 4: unknown setting 'create.lamda'"),
        ('kind = "confusion"', 'kind = "confused"', "line 39, figure 1: unknown kind of figure 'confused'"),
        ('label = "fig:mine"', 'out = "x"', "line 40, figure 1: 'out' holds for the whole paper"),
        ("[[figure]]", "[figure]", "write [[figure]]"),
        ("[set.create]", "[set.beef]", "the setting 'beef.beta' is for no method"),
        ('name = "main"', "name = main", "line 10"),
    ],
)
def test_a_mistake_is_named_with_its_place_before_any_training(cli, old, new, message):
    Path("draft/ours.toml").write_text(PAPER.replace(old, new))
    result = cli("paper draft/ours.toml")
    assert (result.status, len(result.err.splitlines()), Path("results").exists()) == (2, 1, False)
    assert "draft/ours.toml" in result.err
    assert message in result.err


def test_the_supplement_is_all_there(cli):
    runs = {
        (row["method"], row["protocol"], row["exemplars"])
        for row in cli("paper create-supplement --dry-run --format json").rows
    }
    twenty, cifar = "20 per class", "cifar100_b50_inc10"
    assert runs == {
        *((method, f"cub_b{base}_inc20", twenty) for method in ("beef", "dsgd", "pshd", "create") for base in (0, 100)),
        *(("create", cifar, f"{epc} per class") for epc in (20, 10, 5, 3)),
        *((method, cifar, "none") for method in ("fecam", "pass")),
        *((method, cifar, twenty) for method in ("icarl", "nme-cr")),
        *((method, "cifar100_b0_inc50", twenty) for method in ("der", "beef", "create")),
    }


def test_the_demo_runs(cli):
    written = cli("paper demo --epochs-scale 0.01").out.split()
    assert len([name for name in written if name.endswith(".tex")]) == 3 + 3 + 1
    assert "did you mean 'demo'" in cli("paper dmeo").err


def test_the_manuals_example_is_a_paper(cli):
    Path("manual.toml").write_text((ROOT / "docs/papers.md").read_text().split("```toml")[1].split("```")[0])
    assert len(cli("paper manual.toml --dry-run --format json").rows) == 3 * 6
