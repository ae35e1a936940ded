"""Data in any of the accepted forms gives the clean data's pixels; bad data is named before training."""

import pickle
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import QUICK, arrays, protocol_of, write_cub, write_folders

from cilbench import UsageError
from cilbench.data.readers.locate import open_source
from cilbench.data.sizes import natural_side
from cilbench.data.source import Source
from cilbench.data.store import Store, build_store
from cilbench.protocols.schedule import class_order

CLEAN = arrays([5, 5, 5])
GREY = {name: array[..., :1].repeat(3, 3) if name[0] == "x" else array for name, array in CLEAN.items()}


def load(path, dataset="custom", **changes):
    source = open_source(dataset, Path(path))
    return Store.open(build_store(source, protocol_of("custom_b0_inc1", side=natural_side(source), **changes), ""))


def assert_holds(path, data=CLEAN):
    store = load(path)
    for split, images in (("train", store.train), ("test", store.test)):
        np.testing.assert_array_equal(images.stacked(), data[f"x_{split}"])
        np.testing.assert_array_equal(images.labels, data[f"y_{split}"])


def with_palette(image, path):
    colours, places = np.unique(np.reshape(image, (-1, 3)), axis=0, return_inverse=True)
    indexed = Image.frombytes("P", image.size, places.astype(np.uint8).tobytes())
    indexed.putpalette(colours.tobytes())
    indexed.save(path)


def turned(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        pytest.param(CLEAN, {}, id="clean"),
        pytest.param(CLEAN, {"test": "Val"}, id="val"),
        pytest.param(CLEAN, {"names": ["a b", unicodedata.normalize("NFD", "bé"), "c & d"]}, id="spaces and accents"),
        pytest.param(CLEAN, {"save": lambda image, path: image.save(path.with_suffix(".PNG"))}, id="upper case"),
        pytest.param(CLEAN, {"save": lambda image, path: image.convert("RGBA").save(path)}, id="alpha"),
        pytest.param(CLEAN, {"save": with_palette}, id="palette"),
        pytest.param(
            CLEAN, {"save": lambda image, path: image.convert("CMYK").save(path.with_suffix(".tif"))}, id="cmyk"
        ),
        pytest.param(CLEAN, {"save": turned}, id="exif"),
        pytest.param(GREY, {"save": lambda image, path: image.convert("L").save(path)}, id="grey"),
        pytest.param(
            GREY, {"save": lambda image, path: Image.fromarray(np.uint16(image)[..., 0] * 257).save(path)}, id="16 bit"
        ),
    ],
)
def test_folders_as_people_keep_them(data, options):
    root = write_folders("my dätä", data, **options)
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        for junk in (".DS_Store", "._000.png", "Thumbs.db", ".ipynb_checkpoints/000.png", "__MACOSX/000.png"):
            (folder / junk).parent.mkdir(exist_ok=True)
            (folder / junk).write_bytes(b"junk")
    assert_holds(root, data)


@pytest.mark.parametrize(
    ("data", "images", "labels"),
    [
        pytest.param(CLEAN, lambda x: x, lambda y: np.array(["ant", "bee", "cat"])[y], id="strings"),
        pytest.param(CLEAN, lambda x: x, lambda y: np.array([-1, 9, 10])[y], id="gaps"),
        pytest.param(CLEAN, lambda x: x / 255, lambda y: y[:, None].astype(float), id="floats"),
        pytest.param(CLEAN, lambda x: x.transpose(0, 3, 1, 2).astype(int), lambda y: y, id="channels first"),
        pytest.param(GREY, lambda x: x[..., 0], lambda y: y, id="grey"),
    ],
)
def test_arrays_as_people_keep_them(data, images, labels):
    np.savez("data.npz", **{name: (images if name[0] == "x" else labels)(array) for name, array in data.items()})
    assert_holds("data.npz", data)


@pytest.mark.parametrize(
    "spell",
    [
        lambda lines: "\n".join(lines),
        lambda lines: unicodedata.normalize("NFD", "\n".join(lines)),
        lambda lines: "\ufeff" + "\r\n".join(["My birds;;", "", *lines, ";;"]).replace(",", ";").replace("/", "\\"),
        lambda lines: "\n".join(["File Name, Class, Set", *(line.replace(",", ", ") for line in lines[:0:-1])]),
    ],
)
def test_csv_files_as_people_keep_them(spell):
    root = write_folders("data", CLEAN, names="abé")
    lines = [f"{path.relative_to(root)},{path.parent.name},{path.parts[1]}" for path in sorted(root.rglob("*.png"))]
    (root / "list.csv").write_text(spell(["path,label,split", *lines]), newline="")
    assert_holds(root / "list.csv")


def test_one_folder_of_classes_and_a_csv_without_a_split_agree():
    root = write_folders("data", CLEAN, names=["bus", "train", "van"]) / "train"
    (root / "list.csv").write_text(
        "label,path\n" + "".join(f"{p.parent.name},{p.absolute()}\n" for p in root.glob("*/*"))
    )
    store = load(root)
    assert np.bincount(store.train.labels).tolist() == [4, 4, 4]
    assert store.fingerprint == load(root / "list.csv").fingerprint


def split_of(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return Source.of((np.arange(len(labels)), labels.tolist()))


@given(st.lists(st.integers(5, 60), min_size=1, max_size=20))
def test_the_fixed_split_is_stratified_and_whole(sizes):
    source = split_of(sizes)
    assert sorted([*source.train.images, *source.test.images]) == list(range(sum(sizes)))
    assert np.abs(np.array(source.class_sizes) - 0.8 * np.array(sizes)).max() < 1
    assert len(source.train) == 4 * sum(sizes) // 5


def test_the_fixed_split_never_changes():
    assert split_of([10, 7]).test.images == [3, 8, 12, 14]


def test_validation_images_come_from_the_training_images():
    source = split_of([20, 20])
    held = source.for_validation()
    assert sorted([*held.train.images, *held.test.images]) == sorted(source.train.images)


def test_both_cub_splits():
    write_cub("birds/CUB_200_2011", 200, 5)
    ours, official = open_source("cub", Path("birds")), open_source("cub-official", Path("birds/CUB_200_2011"))
    assert (len(ours.train), len(ours.test), ours.class_names[1]) == (800, 200, "002.Bird")
    assert [int(path.stem) for path in official.train.images] == list(range(1, 1000, 2))


def test_large_images_keep_their_size_up_to_the_limit():
    root = write_folders(
        "data", arrays([2, 2]), save=lambda image, path: image.resize((300, 240 + int(path.stem))).save(path)
    )
    assert load(root).train.shapes.tolist() == [[240, 300], [241, 300], [242, 300], [243, 300]]
    assert load(root, cache_side=224).train[0].shape == (224, 280, 3)


def test_mixed_sizes_run_at_224(cli):
    (row,) = cli(
        f"run --methods replay --protocol custom_b2_inc1 {QUICK} --format json --data", write_cub("b", 3, 2)
    ).rows
    assert "resnet8" in row["departures"]
    assert cli("table --columns extra_mb --format json").rows[0]["extra_mb"] == 3 * 3 * 224 * 224 / 2**20


def test_imagenet100_is_a_fixed_subset():
    Image.new("RGB", (4, 4)).save("image.png")
    for split in ("train", "val"):
        for label in range(1000):
            Path(f"net/{split}/n{label:04}").mkdir(parents=True)
            shutil.copy("image.png", f"net/{split}/n{label:04}/0.JPEG")
    expected = sorted(f"n{label:04}" for label in class_order(1000, 1993)[:100])
    assert open_source("imagenet100", Path("net")).class_names == expected
    assert len(open_source("imagenet1000", Path("net")).class_names) == 1000


def test_a_changed_folder_or_a_damaged_cache_is_decoded_again(tmp_path, monkeypatch):
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "cache"))
    root = write_folders("data", CLEAN)
    before = load(root).fingerprint
    next(tmp_path.glob("cache/images/*/train.bytes")).write_bytes(b"short")
    assert_holds(root)
    Image.new("RGB", (8, 8), "red").save(root / "train/a/000.png")
    assert load(root).fingerprint != before
    assert load(root).train[0][0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "test/b/003.png").write_bytes(b"?"), "cannot read the image .*b/003.png"),
        (lambda root: (root / "train/empty").mkdir(), "train/empty holds no images"),
        (lambda root: shutil.rmtree(root / "test/c"), "no test images of 'c'"),
        (lambda root: shutil.copytree(root / "test/c", root / "test/d"), "no training images of 'd'"),
        (lambda root: (root / "test").rename(root / "tset"), "no test/ or val/; it holds 'tset'"),
        (lambda root: Image.new("1", (9000, 9000)).save(root / "train/a/000.png"), "the limit is 80,000,000"),
    ],
)
def test_bad_folders_are_named(damage, message):
    damage(write_folders("data", CLEAN))
    with pytest.raises(UsageError, match=message):
        load("data")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_train": CLEAN["x_train"] / 127.5 - 1}, "give raw pixels"),
        ({"x_train": CLEAN["x_train"].reshape(15, -1)}, "N x H x W"),
        ({"y_train": CLEAN["y_train"][1:]}, "one label for each"),
        ({"y_train": CLEAN["y_train"] + 0.5}, "whole numbers"),
        ({"y_train": CLEAN["y_train"].astype(object)}, "numbers and strings"),
    ],
)
def test_bad_arrays_are_named(change, message):
    np.savez("data.npz", **CLEAN | change)
    with pytest.raises(UsageError, match=message):
        load("data.npz")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train/a/000.png,a,test", "line 3: .*another label or split"),
        ("train/a/999.png,a,train", "line 3: no such image"),
        ("train/a/001.png,,train", "line 3: no label"),
        ("train/a/001.png,a,1", "line 3: the split is '1'"),
    ],
)
def test_bad_csv_lines_are_named(line, message):
    (write_folders("data", CLEAN) / "list.csv").write_text(f"path,label,split\ntrain/a/000.png,a,train\n{line}\n")
    with pytest.raises(UsageError, match=message):
        load("data/list.csv")


def test_a_cifar_pickle_cannot_call_a_function():
    Path("cifar").mkdir()
    for name in ("meta", "train", "test"):
        Path("cifar", name).write_bytes(pickle.dumps({"data": print}))
    with pytest.raises(UsageError, match=r"refers to builtins\.print"):
        open_source("cifar100", Path("cifar"))
