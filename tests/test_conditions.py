"""Class orders, subsets, task sizes, sides and backbones of the user's choice."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import QUICK, arrays, outcomes, write_folders

import cilbench
from cilbench.planning.pretrained import fetch_weights
from cilbench.records.record import finished_records

NAMES = ["ant", "bee fly", "cat", "dog", "eel"]
NET = """
from torch import nn
from widths import WIDTH

class Net(nn.Sequential):
    last_stage = "1"
    def __init__(self):
        super().__init__(nn.LazyConv2d(4, 3), nn.Conv2d(4, WIDTH, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

class Maps(nn.Identity):
    pass
"""


@pytest.fixture
def run(cli):
    write_folders("data", arrays([4] * 5), NAMES)
    return lambda options: cli(
        f"run --methods replay --protocol custom_b0_inc2 {QUICK} --data data --format markdown {options}"
    )


def only_record():
    (record,) = finished_records(Path("results"))
    return record


@pytest.mark.parametrize(
    "text",
    [
        "eel\nbee fly\nant\ndog\ncat\n",
        "\ufeffeel\r\nbee fly \r\n\r\nant\r\ndog\r\ncat",
        "[4, 1, 0, 3, 2]",
        "4 1 0 3 2",
        "4.000e+00\n1.000e+00\n0.000e+00\n3.000e+00\n2.000e+00",
        "eel, bee fly, ant, dog, cat",
    ],
)
def test_a_class_order_by_names_or_numbers(run, text):
    Path("order.txt").write_text(text, newline="")
    assert "class order of order.txt" in run("--class-order order.txt").out
    assert only_record().class_names == ("eel", "bee fly", "ant", "dog", "cat")


def test_the_natural_order_holds_over_seeds_which_are_averaged(run):
    assert all(part in run("--class-order natural --seeds 1,2").out for part in ("natural class order", "over 2 seeds"))
    assert {record.class_names for record in finished_records(Path("results"))} == {tuple(NAMES)}


def test_each_is_in_the_key_and_the_caption_and_the_config(run, cli):
    Path("few.txt").write_text("dog\nant\ncat")
    said = {
        "": "B0 Inc2",
        "--class-order natural": "natural class order",
        "--classes few.txt": "the 3 classes of few.txt",
        "--classes few.txt --class-order few.txt": "class order of few.txt",
        "--protocol custom_tasks1-3-1": "data tasks 1-3-1",
        "--side 12": "side 12 px",
    }
    assert [text for options, text in said.items() if text not in run(options).out] == []
    records = finished_records(Path("results"))
    assert len(records) == len(said)
    assert ("dog", "ant", "cat") in {record.class_names for record in records}
    assert [1, 4, 5] in [[task.classes for task in record.tasks] for record in records]
    for config in Path("results").glob("runs/*/*/config.toml"):
        cli("run --device cpu --out again --config", config)
    assert outcomes("again") == outcomes("results")


def test_a_subset_is_the_data_without_the_other_classes(run, cli):
    Path("few.txt").write_text("3\n0\n2")
    picked = cli("data data --classes few.txt --format json").rows
    for name in ("bee fly", "eel"):
        for split in ("train", "test"):
            shutil.rmtree(Path("data", split, name))
    assert picked == cli("data data --format json").rows


def test_a_named_dataset_at_another_side_is_charged_at_that(cli):
    (row,) = cli("memory --methods replay --protocol cub_tasks150-50 --side 32 --format json").rows
    assert (row["exemplar_bytes"], row["backbone_params"]) == (200 * 20 * 3 * 32 * 32, 11_168_832)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("ant\ncta", "--classes list.txt", "did you mean 'cat'?"),
        ("cat, dgo\nant, eel", "--classes list.txt", "did you mean 'dog'?"),
        ("0\n5", "--classes list.txt", "there is no class 5"),
        ("ant\nant", "--classes list.txt", "lists 'ant' 2 times"),
        ("", "--classes list.txt", "lists no classes"),
        ("ant\ncat", "--class-order list.txt", "leaves out 'bee fly', 'dog', 'eel'"),
        ("", "--class-order natrual", "cannot read natrual"),
        ("", "--class-order natural --order-seed 1", "give one"),
        ("", "--protocol custom_tasks2-2", "the data has 5 classes, and its tasks take 4"),
        ("", "--protocol custom_tasks5-0", "at least 1"),
        ("", "--side 5000", "--side = '5000'"),
        ('{"model_name": "icarl"}', "--config list.txt", "docs/from-pycil.md"),
        ("", "--backbone resnet50", "did you mean 'timm:resnet50'"),
        ("", "--backbone net.py", "name the class too"),
        ("", "--backbone net.py:Nat", "has no class or function 'Nat'"),
        ("", "--backbone net.py:Maps", "for 2 images gave (2, 3, 8, 8)"),
        ("", "--backbone net.py:Net --side 4", "cannot take 4 px images"),
    ],
)
def test_a_mistake_is_named(run, text, options, message):
    for name, content in (("list.txt", text), ("net.py", NET), ("widths.py", "WIDTH = 7")):
        Path(name).write_text(content)
    result = run(options)
    assert (result.status, len(result.err.splitlines()), message in result.err) == (2, 1, True), result.err


def test_an_own_backbone_is_counted_labelled_keyed_and_copied(run, cli):
    Path("net.py").write_text(NET)
    for width, jobs in ((7, 1), (9, 2)):
        Path("widths.py").write_text(f"WIDTH = {width}")
        assert "backbone net.py:Net (version " in run(f"--backbone net.py:Net --methods create,memo --jobs {jobs}").out
    rows = cli("table --columns backbone_params --format json").rows
    first, last = 4 * 28, 37
    assert sorted(row["backbone_params"] for row in rows) == [first + last * size for size in (7, 9, 3 * 7, 3 * 9)]
    assert "own network" not in cli("table").out
    Path("net.py").unlink()
    folder = cilbench.results().folder[0]
    assert "--trust-code" in cli("predict", folder, "data/test").err
    assert len(cli("predict --trust-code --top 1 --format json", folder, "data/test").rows) == 15


def test_timms_own_alias_is_honoured(cli):
    shown = cli(
        "run --methods simplecil --protocol cifar100_b0_inc50 --dry-run --backbone timm:vit_base_patch16_224_in21k"
    ).out
    assert "timm:vit_base_patch16_224.augreg_in21k at" in shown


def test_safetensors_weights_for_a_vit_that_timm_would_read_as_arrays():
    given = timm.create_model(name := "vit_tiny_patch16_224.augreg_in21k_ft_in1k").state_dict()
    save_file(given, "model.safetensors")
    assert torch.equal(
        torch.load(fetch_weights(f"timm:{name}", Path("model.safetensors")))["pos_embed"], given["pos_embed"]
    )
