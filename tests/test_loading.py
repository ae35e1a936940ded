import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from support import METHODS, QUICK, arrays, lean, small_backbone, write_folders

import cilbench
from cilbench.records.record import read_record

PREDICT = """
import json, sys, numpy, cilbench
images = numpy.load(sys.argv[1])["x_test"]
print(json.dumps([[best[0][0] for best in cilbench.load(run).predict(images)] for run in sys.argv[2:]]))
"""


def recorded(folder):
    """The final predictions as class names, in the order of the test set."""
    record = read_record(folder)
    with np.load(folder / "predictions.npz") as stored:
        labels = stored[f"{record.setup.method.headline}_{len(record.tasks) - 1}"][stored["rows"].argsort()]
    return [record.class_names[label] for label in labels]


def test_a_new_process_gives_the_recorded_predictions(tiny):
    options = {"protocol": "custom_b3_inc2", "data": tiny, "epochs_scale": 0.05}
    folders = [
        cilbench.run(name, backbone=small_backbone(name), set=lean(name), **options).folder[0] for name in METHODS
    ]
    found = json.loads(subprocess.check_output([sys.executable, "-c", PREDICT, tiny, *folders]))
    assert found == [recorded(folder) for folder in folders]
    assert len({tuple(names) for names in found}) > 3


def test_predict(cli):
    write_folders("data", arrays([6] * 3), names=["ant", "bee", "cat"])
    cli(f"run --methods icarl --protocol custom_b2_inc1 {QUICK} --data data")
    (folder,) = Path("results/runs").glob("*/*")
    rows = cli("predict --top 2 --format json", folder, "data/test").rows
    assert [row["class"] for row in rows if row["rank"] == 1] == recorded(folder)
    assert rows[0]["score"] > rows[1]["score"]
    assert f"one is {folder}" in cli("predict results data/test").err
    assert "cannot read the image gone.png" in cli("predict", folder, "gone.png").err
