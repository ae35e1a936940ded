import json
from pathlib import Path

import pytest
from PIL import Image
from records import write_record

from cilbench.records.record import finished_records
from cilbench.reporting.plots import figures
from cilbench.reporting.study_tables import area_under

DIGITS = "--protocol digits_b6_inc2 --epochs-scale 0.05 --device cpu --format json"


def test_the_surveys_areas():
    assert area_under([7.6, 12.4, 16.0, 19.8, 23.5], [58.4, 64.7, 67.1, 68.9, 69.97]) == pytest.approx(10.479895)
    assert area_under([1273, 329, 493, 755, 872, 1180], [66.6, 45.2, 52.2, 61.04, 59.8, 65.9]) == pytest.approx(
        554.0943
    )


def test_epc(cli):
    many, few, fecam = cli(f"study epc --methods create,fecam --epc 5,3 {DIGITS}").rows
    assert [row["epc"] for row in (many, few, fecam)] == [5, 3, None]
    statistics, exemplars = 4 * 10 * (64 + 64 * 64), 3 * 10 * 3 * 8 * 8
    assert few["saving_extra_vs_fecam"] == pytest.approx(100 * (1 - exemplars / statistics))
    assert few["saving_total_vs_fecam"] == pytest.approx(
        100 * (1 - (4 * 115_600 + exemplars) / (4 * 74_640 + statistics))
    )
    assert few["gain_avg_vs_fecam"] == few["avg"] - fecam["avg"]
    assert sorted(record.tasks[0].stages[0].shared for record in finished_records(Path("results"))) == [
        False,
        False,
        True,
    ]
    (folder,) = Path("results/studies").iterdir()
    assert {"table.tex", "digits_b6_inc2-curve.pdf", "digits_b6_inc2-epc.pdf", "digits_b6_inc2-mb.png"} <= {
        path.name for path in folder.iterdir()
    }
    assert "Study: epc on digits_b6_inc2" in Path(cli("report").out.strip()).read_text()


def test_more_storage_is_a_ratio(cli):
    row = cli(f"study epc --methods replay,pass --epc 20 {DIGITS} --format markdown").out.splitlines()[2]
    assert f"{200 * 3 * 8 * 8 / 2564:.1f}\N{MULTIPLICATION SIGN}" in row


def test_an_ablation_needs_nothing_to_vary(cli):
    assert len(cli(f"study ablation --methods icarl,nme-cr {DIGITS}").rows) == 2


def test_budget(cli):
    rows = cli(f"study budget --methods replay,der --mb 0.3,1.2 {DIGITS}").rows
    small, large, unfit, fit = rows
    assert all(row["used_mb"] <= row["budget_mb"] for row in (small, large, fit))
    assert (small["exemplars"], large["note"]) == (60, "saturated")
    assert small["auc_a"] == pytest.approx(0.9 * (small["avg"] + large["avg"]) / 200, rel=1e-4)
    assert (unfit["last"], fit["auc_a"]) == (None, None)
    assert "der does not fit in 0.3 MB: it needs 0.86" in unfit["note"]


def test_matching_a_method(cli):
    replay, icarl, pass_ = cli(f"study budget --methods replay,icarl --match pass --count extra {DIGITS}").rows
    assert (pass_["budget_mb"] * 2**20, pass_["note"], replay["exemplars"]) == (2564, "matched", 10)
    assert "buys less than one exemplar per class" in icarl["note"]
    (study,) = Path("results/studies").glob("*/study.json")
    assert "counting exemplars and statistics" in json.loads(study.read_text())["table"]["caption"]


def test_stability(cli):
    (row,) = cli(f"study stability --methods wa {DIGITS}").rows
    (record,) = finished_records(Path("results"))
    assert (row["old"], row["new"]) == (record.tasks[-1].head.old, record.tasks[-1].head.new)
    assert min(row["old"], row["new"]) <= row["last"] <= max(row["old"], row["new"])


def test_ablation(cli):
    rows = cli(f"study ablation --methods icarl,nme-cr --vary nme-cr.lambda=0,1 {DIGITS}").rows
    assert [row["label"] for row in rows] == ["iCaRL", "NME + L_CR", "NME + L_CR (lambda=0.0)"]
    assert rows[0]["avg"] == rows[2]["avg"] != rows[1]["avg"]


def test_curves_show_the_mean_a_band_and_the_average():
    for seed, last in enumerate([50, 60]):
        write_record("_a", last, seed)
    ((name, figure),) = figures(finished_records(Path("results")), ["curve"])
    (axes,) = figure.axes
    assert name == "cub_b0_inc100-curve"
    assert axes.lines[0].get_xydata().tolist() == [[100, 90], [200, 55]]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].min() == pytest.approx(55 - 50**0.5)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_A: Avg 72.5"]


def test_plot_writes_pdf_and_png_at_column_width(cli):
    write_record("a", 50)
    paths = [Path(line) for line in cli("plot").out.splitlines()]
    assert {path.stem.rpartition("-")[2] for path in paths} == {"curve", "mb", "stability", "matrix"}
    assert all(path.read_bytes().startswith(b"%PDF") for path in paths[::2])
    assert all(Image.open(path).width == 825 for path in paths[1::2])
