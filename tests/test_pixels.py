"""Pixels are never silently wrong, at whatever depth and size they come, and however they are cached."""

import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from layouts import hub
from PIL import Image
from support import QUICK, arrays, outcomes, write_cub, write_folders

from cilbench.data.decode import decode
from cilbench.data.readers.locate import open_source

CLEAN = arrays([5] * 3)
GREY = {name: array[..., 0] if name[0] == "x" else array for name, array in CLEAN.items()}


def found(cli, path, *options):
    (row,) = cli("data --format json", path, *options).rows
    return row


def saved(data):
    np.savez("data.npz", **data)
    return "data.npz"


def with_first(images, value):
    images.flat[0] = value
    return images


def test_an_overshoot_and_a_split_on_another_scale_give_the_clean_pixels(cli):
    clean = CLEAN | {"x_train": with_first(CLEAN["x_train"].copy(), 255)}
    expected = found(cli, saved(clean))["fingerprint"]
    overshooting = {"x_train": with_first(clean["x_train"] / 255, 1.0001), "x_test": clean["x_test"] / 255}
    for change in (overshooting, {"x_test": clean["x_test"] / 255}, {"x_train": clean["x_train"] * np.uint16(257)}):
        assert found(cli, saved(clean | change))["fingerprint"] == expected


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (with_first(CLEAN["x_train"] / 255, 1.7), "ambiguous"),
        (with_first(CLEAN["x_train"] / 255, 200), "ambiguous"),
        (CLEAN["x_train"] // 16, "ambiguous"),
        (with_first(CLEAN["x_train"] / 255, np.nan), "give raw pixels"),
        (CLEAN["x_train"] * np.int32(16), "give raw pixels"),
        (CLEAN["x_train"] * np.uint16(16), "nearly black"),
    ],
)
def test_arrays_in_other_ranges_are_refused(cli, images, message):
    result = cli("data", saved(CLEAN | {"x_train": images}))
    assert (result.status, message in result.err) == (2, True)


def files_of(convert, suffix=".tif"):
    return write_folders(
        "data",
        GREY,
        save=lambda image, path: Image.fromarray(convert(np.asarray(image))).save(path.with_suffix(suffix)),
    )


@pytest.mark.parametrize("convert", [lambda x: np.float32(x / 255), np.float32, lambda x: np.int32(x) * 257])
def test_files_of_floats_and_of_32_bits(cli, convert):
    assert found(cli, files_of(convert))["fingerprint"] == found(cli, saved(GREY))["fingerprint"]


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x: np.uint16(x) * 16, "are nearly black: no pixel is above 1"),
        (np.uint16, "are nearly black"),
        (lambda x: np.uint16(x) * 64, "of the training images are nearly black"),
        (lambda x: np.float32(x) * 9, "its values run from"),
        (lambda x: np.int32(x) - 9999, "its values run from"),
    ],
)
def test_files_that_use_part_of_their_range_are_named(cli, convert, message):
    assert message in cli("data", files_of(convert)).err


@pytest.mark.parametrize(("mode", "ink", "paper"), [("RGBA", 0, 255), ("LA", 0, 255), ("P", 0, 255), ("RGBA", 255, 0)])
def test_ink_on_a_transparent_image_is_visible(mode, ink, paper):
    pixels = np.full((4, 4, 4), ink, np.uint8)
    pixels[..., 3] = 255 * np.eye(4)
    Image.fromarray(pixels).convert(mode).save("ink.png")
    for stored in (Path("ink.png"), pixels):
        np.testing.assert_array_equal(decode(stored, 4, None)[..., 1], np.where(np.eye(4), ink, paper))


def test_a_mask_of_ones_and_zeros_hides_no_picture():
    pixels = np.dstack([CLEAN["x_train"][0], np.tri(8, dtype=np.uint8)])
    np.testing.assert_array_equal(decode(pixels, 8, None)[-1], CLEAN["x_train"][0, -1])


def test_images_keep_their_own_size_and_an_odd_one_takes_the_usual(cli):
    assert found(cli, saved(arrays([3] * 2, side=96)))["side"] == 96
    cli(f"run --methods replay --protocol custom_b0_inc1 {QUICK} --data data.npz")
    assert cli("table --columns extra_mb --format json").rows[0]["extra_mb"] == 6 * 3 * 96 * 96 / 2**20
    odd = write_folders("data", arrays([3] * 2, side=32)) / "train/a/000.png"
    Image.open(odd).crop((0, 0, 32, 31)).save(odd)
    assert found(cli, "data")["side"] == 32


def test_reading_grey_arrays_takes_little_more_memory_than_they_do():
    pixels, labels = np.random.default_rng(0).integers(256, size=(5000, 64, 64), dtype=np.uint8), np.arange(5000) % 5
    path = Path(saved({"x_train": pixels, "y_train": labels, "x_test": pixels[:5], "y_test": labels[:5]}))
    tracemalloc.start()
    open_source("custom", path).for_validation()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * pixels.nbytes


@pytest.mark.parametrize("kind", ["large", "small", "parquet"])
def test_decoding_as_they_are_read_gives_the_cached_results(cli, kind, monkeypatch):
    writers = {"large": lambda: write_cub("data", 3, 4), "small": lambda: write_folders("data", CLEAN)}
    data = writers.get(kind, lambda: hub(Path("data"), CLEAN, list("abc")))()
    command = f"run --methods icarl --protocol custom_b2_inc1 {QUICK} --data {data}" + " --side 72" * (kind == "large")
    cli(command, "--out", "cached")
    monkeypatch.setenv("CILBENCH_CACHE", "cache")
    assert "decoded as they are read" in cli(command, "--cache-gb", 0).err
    assert outcomes("results") == outcomes("cached")
    assert [path.name[-6:] for path in Path("cache/images").iterdir() if path.is_dir()] == ["-index"]


def test_the_cache_never_takes_more_than_is_free(cli, monkeypatch):
    monkeypatch.setenv("CILBENCH_CACHE", "cache")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert "has room for" in cli("data", write_cub("data", 3, 4)).err
    assert sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file()) < 10_000


def test_an_image_that_changes_during_an_uncached_run_fails_it(cli, monkeypatch):
    monkeypatch.setenv("CILBENCH_CACHE", "cache")
    Path("mine.py").write_text(
        "import shutil\nfrom cilbench.methods.replay import Replay\nclass Mine(Replay):\n"
        "    def finish(self, task): shutil.copy('data/test/a/001.png', 'data/test/a/000.png')"
    )
    result = cli(
        f"run --methods mine.py:Mine --protocol custom_b2_inc1 {QUICK} --cache-gb 0 --data",
        write_folders("data", CLEAN),
    )
    assert (result.status, "a/000.png has changed" in result.err) == (1, True)


def test_the_preview_shows_the_test_images_as_they_are(cli):
    found(cli, saved(CLEAN), "--preview", "sheet.png")
    tile = np.asarray(Image.open("sheet.png"))[120:216:12, 150:246:12]
    np.testing.assert_array_equal(tile, CLEAN["x_test"][3])
