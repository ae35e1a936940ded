import csv
import html
import io
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from records import write_record
from scipy.stats import ttest_rel
from support import ROOT

from cilbench.protocols.memory import ExemplarRule
from cilbench.records.record import finished_records
from cilbench.records.table import Table
from cilbench.reporting.cells import cells
from cilbench.reporting.comparison import comparison_table
from cilbench.reporting.latex import latex as to_latex
from cilbench.reporting.render import save_table

AWKWARD = r"=a_b & 5% $x$ #1 \end <i>y</i> {z} ~^ | [k] *"


def test_best_is_bold_and_second_underlined(cli):
    for method, last in (("a", 50), ("b", 70), ("c", 60)):
        write_record(method, last)
    write_record("a", 30, protocol="cub_b150_inc50")
    latex = cli("table --format latex --protocols cub_b0_inc100,cub_b150_inc50 --methods c,b,a").out
    assert r"\multicolumn{3}{c}{CUB-200 B0 Inc100} & \multicolumn{3}{c@{}}{CUB-200 B150 Inc50}" in latex
    assert [line for line in latex.splitlines() if " & 1.23" in line] == [
        r"C & 1.23 & \underline{60.00} & \underline{75.00} & -- & -- & -- \\",
        r"B & 1.23 & \textbf{70.00} & \textbf{80.00} & -- & -- & -- \\",
        r"A & 1.23 & 50.00 & 70.00 & 1.23 & 30.00 & 60.00 \\",
    ]
    assert "**40.00**" not in cli("table --format markdown --columns forgetting").out
    assert "**20.00**" in cli("table --format markdown --columns forgetting").out


def test_latex_dashes():
    table = Table(["a--b", "x"], [cells("nme-cr", "-1.50 [-2.00, -1.00]")], "", [])
    assert r"a-{}-b & x \\" in to_latex(table)
    assert r"nme-cr & $-$1.50 {[}$-$2.00, $-$1.00{]} \\" in to_latex(table)


def test_seeds_are_averaged_and_paired(cli):
    ours, theirs = [61, 64, 70], [60, 60, 65, 10]
    for method, scores in (("a", ours), ("b", theirs)):
        for seed, last in enumerate(scores):
            write_record(method, last, seed)
    row, reference = cli("table --versus b --columns last,mb --format json").rows
    interval = ttest_rel(ours, theirs[:3]).confidence_interval()
    assert (row["n"], row["last"], row["last_std"], row["mb"]) == (3, 65, pytest.approx(21**0.5), 3)
    assert (row["pairs"], reference["last_diff"]) == (3, None)
    assert (row["last_diff"] - row["last_diff_ci95"], row["last_diff"] + row["last_diff_ci95"]) == pytest.approx(
        interval
    )
    assert "65.00 ± 4.58" in cli("table").out


@pytest.mark.parametrize(
    ("difference", "said"),
    [
        ({"epochs_scale": 0.1}, "not the standard protocol: epochs"),
        ({"conditions": {"backbone": "resnet32"}}, "not the standard protocol: backbone resnet32"),
        ({"conditions": {"exemplars": ExemplarRule(count=3, per="class")}}, "A (3 per class)"),
        ({"data": {"fingerprint": "g", "name": "copy"}}, "copy, a split"),
        ({"data": {"fingerprint": "g", "validation": True}}, "validation images"),
        ({"changed": {"beta": 4}}, "A (beta=4)"),
        ({"code": "edited"}, "A (version "),
        ({"precision": "bf16"}, "A (bf16)"),
        ({"order_seed": 7}, "A (order 7)"),
    ],
    ids=str,
)
def test_runs_that_differ_are_not_averaged(cli, difference, said):
    write_record("a", 50, seed=1)
    write_record("a", 70, seed=2, **difference)
    assert sorted((row["n"], row["last"]) for row in cli("table --format json --all-versions").rows) == [
        (1, 50),
        (1, 70),
    ]
    assert said in cli("table --all-versions").out


def test_a_run_whose_seed_is_the_fixed_order_joins_that_orders_runs(cli):
    write_record("a", 50, seed=1)
    write_record("a", 70, seed=2, order_seed=1)
    assert [(row["n"], row["label"]) for row in cli("table --format json").rows] == [(2, "A (order 1)")]


def test_the_supplements_table_needs_no_runs(cli):
    command = "table --published --protocols cub_b0_inc20,cub_b100_inc20"
    latex = cli(f"{command} --format latex").out
    assert latex == cli("table --published --format latex").out
    assert "111.70 & 49.07 & 56.15 & 67.02 & 63.73 & 66.11" in latex
    assert r"17.72 & \textbf{58.78} & \textbf{60.81} & 17.72 & \textbf{70.82} & \textbf{73.85}" in latex
    assert r"111.70 & \underline{58.10} & 59.75 & 67.02 & 67.35 & 68.80" in latex
    assert "Quoted, not measured" in latex
    assert all(row["quoted"] and row["source"] and row["backbone"] for row in cli(f"{command} --format json").rows)


def test_shortened_runs_do_not_share_a_column_with_quoted_figures(cli):
    write_record("create", 50, protocol="cub_b0_inc20", epochs_scale=0.1)
    latex = cli("table --published --methods create --format latex").out
    assert r"CREATE & 1.23 & 50.00 & 86.00 & -- & -- & -- \\" in latex
    assert r"& -- & -- & -- & 17.72 & 58.78 & 60.81 \\" in latex


@pytest.fixture
def awkward():
    write_record(AWKWARD, 50, title=AWKWARD, protocol="custom_b0_inc3", data={"name": AWKWARD})


def test_names_stay_text(cli, awkward):
    assert cli("table --format json").rows[0]["method"] == AWKWARD
    assert next(csv.DictReader(io.StringIO(cli("table --format csv").out)))["method"] == f"'{AWKWARD}"
    assert AWKWARD in cli("table").out
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(cli("table --format markdown").out)
    assert f">{html.escape(AWKWARD)}</td>" in rendered
    page = Path(cli("report").out.strip()).read_text()
    assert html.escape(AWKWARD) in page
    assert "<i>" not in page


@pytest.mark.skipif(not shutil.which("pdflatex") or not shutil.which("pdftotext"), reason="needs LaTeX and poppler")
@pytest.mark.parametrize("document", ["table.tex", "paper.tex"])
def test_the_tex_file_compiles_alone_and_inside_a_paper(awkward, document):
    save_table(comparison_table(finished_records(Path("results"))), Path("table"))
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}After\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-jobname=page", document], check=True, stdin=subprocess.DEVNULL)
    text = subprocess.check_output(["pdftotext", "page.pdf", "-"], text=True)
    assert r"& 5% $x$ #1 \end <i>y</i> {z}" in text
    assert ("After" in text) == (document == "paper.tex")


def test_a_damaged_record_is_named_and_the_rest_stay_usable(cli):
    write_record("a", 50)
    path = write_record("b", 60) / "record.json"
    whole = path.read_text()
    for damage in (whole[:100], "", json.dumps(json.loads(whole) | {"tasks": []})):
        path.write_text(damage)
        result = cli("table --format json")
        assert [row["method"] for row in result.rows] == ["a"]
        assert f"{path} is damaged" in result.err
    path.write_text(json.dumps(json.loads(whole) | {"format": 99}))
    assert "has format 99" in cli("table").err


def test_records_of_format_1_open_whole():
    paths = list((ROOT / "results/measured").glob("*/runs/*/*/record.json"))
    records = [record for out in (ROOT / "results/measured").iterdir() for record in finished_records(out)]
    assert len(records) == len(paths) > 0
    for record in records:
        (path,) = (path for path in paths if path.parent.name == record.setup.folder(Path()).name)
        assert record.model_dump(mode="json", exclude_unset=True) == json.loads(path.read_text())


def test_figures_on_a_vit_are_quoted_only_when_asked_for(cli):
    command = "table --published --protocols cifar100_b0_inc10 --format json"
    assert "inflora" not in {row["method"] for row in cli(command).rows}
    assert {row["last"] for row in cli(command, "--methods", "inflora").rows} == {86.51, 86.95, 87.09}


def test_a_method_trained_from_scratch_is_not_set_beside_its_figure_on_a_vit(cli):
    command = "table --published --protocols cifar100_b0_inc10 --methods fecam --format json"
    assert [row["last"] for row in cli(command).rows] == [85.7]
    write_record("fecam", 40, protocol="cifar100_b0_inc10")
    assert [row["last"] for row in cli(command).rows] == [40]
