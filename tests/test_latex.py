"""Tables as a 10 pt two-column paper prints them."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from records import write_record

from cilbench.protocols.memory import ExemplarRule
from cilbench.records.record import finished_records
from cilbench.records.table import Table
from cilbench.reporting.cells import cells
from cilbench.reporting.columns import COLUMNS
from cilbench.reporting.comparison import comparison_table
from cilbench.reporting.latex import latex
from cilbench.reporting.study_tables import AtBudget, budget_table, epc_table

pytestmark = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")

SIX = {"create": "CREATE", "beef": "BEEF", "dsgd": "DSGD", "pshd": "PsHD", "fecam": "FeCAM", "pass": "PASS"}
PROTOCOLS = ("cub_b0_inc20", "cub_b100_inc20")
PAPER = r"""\documentclass[10pt,twocolumn]{article}\usepackage{booktabs}
\setlength{\textwidth}{497pt}\setlength{\columnsep}{23pt}\setlength{\textheight}{640pt}
\begin{document}Text.%s\end{document}"""


def compiled(tables):
    Path("paper.tex").write_text(PAPER % "\\clearpage\n".join(tables))
    result = subprocess.run(["pdflatex", "-halt-on-error", "paper"], stdin=subprocess.DEVNULL, capture_output=True)
    log = Path("paper.log").read_text("latin-1")
    assert result.returncode == 0, log[-2000:]
    return log


def write_six(protocol, epc=20):
    for number, (method, title) in enumerate(SIX.items()):
        rule = None if method in ("fecam", "pass") else ExemplarRule(count=epc, per="class")
        for seed in (1, 2, 3):
            write_record(method, 50 + number + 13 * seed, seed, protocol, title, conditions={"exemplars": rule})


def test_every_kind_of_table_fits(cli):
    for protocol in PROTOCOLS:
        write_six(protocol)
    main = finished_records(Path("results"))
    one = [record for record in main if record.setup.protocol.name == PROTOCOLS[0]]
    options = ["", "--published", "--versus beef", f"--columns {','.join(COLUMNS)}", f"--protocols {PROTOCOLS[0]}"]
    tables = [cli(f"table --format latex {more}").out for more in options]
    tables.append(cli("table --published --out none --format latex").out)
    tables.append(cli("table --published --out none --methods der,icarl,create --format latex").out)
    planned = f"--methods {','.join(SIX)} --format latex --protocol"
    tables += [cli(f"memory {planned} {','.join(PROTOCOLS)}").out, cli(f"run --dry-run {planned} {PROTOCOLS[1]}").out]
    tables += [cli(f"{words} --format latex").out for words in ("list methods", "list beef")]
    for columns in (("old", "new", "last"), ("last", "avg", "forgetting")):
        tables.append(latex(comparison_table(one, columns)))
    budgets = [
        AtBudget(method, title, size, [record for record in one if record.setup.method.name == method], "saturated")
        for method, title in SIX.items()
        for size in (2**28, 2**30)
    ]
    tables.append(latex(budget_table([*budgets, AtBudget("der", "DER", 2**28, [], "der does not fit")], "total")))
    for epc in (10, 5, 3):
        write_six(PROTOCOLS[0], epc)
    studied = [record for record in finished_records(Path("results")) if record.setup.protocol.name == PROTOCOLS[0]]
    tables += [latex(epc_table(studied)), cli("table --format latex").out]

    log = compiled(tables)
    assert not re.findall(r"Overfull .*|Float too large.*", log)
    assert not re.search(r"\\(scriptsize|tiny|resizebox|scalebox)", "".join(tables))
    assert [table.count(r"\begin{table*}") for table in (tables[0], tables[4], tables[5])] == [1, 0, 0]


def test_that_check_can_fail():
    assert "Overfull" in compiled(
        [r"\begin{table}\centering\begin{tabular}{l}" + "wide " * 20 + r"\end{tabular}\end{table}"]
    )


def test_the_caption_is_short_and_says_shared_things_once(cli):
    for protocol in PROTOCOLS:
        write_six(protocol)
    text = cli("table --format latex").out
    caption = re.search(r"\\caption\{(.*)\}", text)[1]
    assert len(caption) < 250
    assert [caption.count(fact) for fact in ("strong augmentation", "20 per class", "over 3 seeds")] == [1, 1, 1]
    assert (r"\label{tab:cub_b0_inc20+cub_b100_inc20}" in text, "& n " in text) == (True, False)
    write_record("create", 50, seed=4, protocol=PROTOCOLS[0], title="CREATE")
    own = cli("table --format latex --caption", "50% ours.", "--label", "tab:a}b").out
    assert all(part in own for part in (r"\caption{50\% ours. Mean", r"\label{tab:a-b}", "& n "))
    bare = cli("table --format tabular").out.splitlines()
    assert (bare[0].startswith(r"\begin{tabular}"), bare[-1]) == (True, r"\end{tabular}")


def test_any_name_compiles_and_fits():
    names = ["".join(map(chr, range(start, start + 8))) for start in range(0x20, 0x420, 8)]
    names += ["β-VAE Ω", "Erdős Łódź", "中文 🙂", "W" * 90, "a long name " * 12]
    tables = [
        latex(Table(["Method", "x"], [cells(name, "1") for name in part], " ".join(part[:20]), [], [(part[-1], 1)]))
        for part in (names[start : start + 20] for start in range(0, len(names), 20))
        if len(part) == 20
    ] + [latex(Table(["Method", "x"], [cells(name, "1")], "", [], [(name, 1)])) for name in names[-13:]]
    assert not re.findall(r"Overfull \\hbox.*", compiled(tables))
    assert r"$\beta$-VAE $\Omega$" in "".join(tables)
