"""One dataset is one dataset in every layout; what is ambiguous or leaks is refused with its remedy."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from layouts import NAMED, NUMBERED, in_folders, in_lists, rows, save, tree, write
from support import QUICK, arrays, coloured, outcomes, write_cub, write_folders

import cilbench

LAYOUTS = NAMED | NUMBERED
DATA, NAMES = arrays([5] * 12), [f"n {label:02}" for label in range(12)]


def found(cli, path, options=""):
    (row,) = cli(f"data --format json {options}", path).rows
    return row


def refusal(cli, path, options=""):
    result = cli(f"data {options}", path)
    assert (result.status, result.out) == (2, "")
    return result.err


@pytest.mark.parametrize("layout", LAYOUTS)
def test_classes_counts_and_side(cli, layout):
    row = found(cli, LAYOUTS[layout](Path("my data"), DATA, NAMES))
    assert row["classes"] == (NAMES if layout in NAMED else [str(label) for label in range(12)])
    assert (row["train"], row["test"], row["side"], row["in_both"]) == (60, 36, 8, 0)


@settings(max_examples=4, phases=[Phase.generate])
@given(st.lists(st.integers(2, 4), min_size=2, max_size=12), st.sampled_from([8, 12]), st.integers(0, 99))
def test_every_layout_gives_one_fingerprint_and_one_result(sizes, side, seed):
    data = arrays(sizes, side) | {"x_train": coloured(sizes, side, seed + 3)[0]}
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(clean := Path(scratch, "clean.npz"), **data)
        paths = [
            writer(Path(scratch, str(number)), data, NAMES[: len(sizes)])
            for number, writer in enumerate(LAYOUTS.values())
        ]
        options = {"backbone": "resnet8", "epochs_scale": 0.001, "device": "cpu"}
        for number, path in enumerate([clean, *paths]):
            cilbench.run(
                "finetune", f"custom_tasks{len(sizes) - 1}-1", data=path, out=f"{scratch}/out{number}", **options
            )
        first, *others = (outcomes(f"{scratch}/out{number}") for number in range(1 + len(paths)))
    assert [name for name, own in zip(LAYOUTS, others, strict=True) if own != first] == []


def test_fingerprints_and_splits_of_release_0_1_0(cli):
    """Each value is what that release gave."""
    np.savez("data.npz", **DATA)
    paths = ["data.npz", write_folders("tree", DATA, NAMES) / "train", write_cub("birds", 3, 4)]
    assert [found(cli, path)["fingerprint"] for path in paths[:2]] == ["12043c5410d82fb0", "fa0ab557956ca71a"]
    assert [found(cli, paths[2])[name] for name in ("train", "test", "side")] == [6, 6, 224]


def test_imagenet100_by_its_lists_or_by_a_file_of_classes(cli):
    names, root = [f"n{label:04}" for label in range(1000)], Path("net")
    data = dict(
        zip(
            ("x_train", "y_train", "x_test", "y_test"),
            (*coloured([1] * 1000, 4, 1), *coloured([1] * 1000, 4, 2)),
            strict=True,
        )
    )
    for split, listed in tree(root, data, names, "{split}/{name}").items():
        write(root / f"{split}_100.txt", [f"{path} {label}" for path, label in listed[:100]])
    assert found(cli, root, "--dataset imagenet100")["classes"] == names[:100]
    assert found(cli, root, "--dataset imagenet1000")["classes"] == names
    for path in root.glob("*.txt"):
        path.unlink()
    write(Path("der.txt"), [f"{name} a remark" for name in names[::10]])
    assert found(cli, root, "--dataset imagenet100 --classes der.txt")["classes"] == names[::10]


def test_a_flat_val_an_unknown_header_and_an_archive_are_explained(cli):
    root = in_lists("{split}", "unused/x", "")(Path("net"), DATA, NAMES)
    shutil.rmtree(root / "unused")
    write(
        root / "trainLabels.csv", ["image,level", *(f"{file[:-4]},{label}" for _, label, file in rows(DATA, "train"))]
    )
    assert "needs a header with the columns 'path' and 'label'" in refusal(cli, root / "trainLabels.csv")
    (root / "trainLabels.csv").write_text((root / "trainLabels.csv").read_text().replace("level", "label"))
    assert [found(cli, root / "trainLabels.csv")[split] for split in ("train", "test")] == [48, 12]

    flat = write_folders("flat", DATA, NAMES, test="val")
    for path in list(flat.glob("val/*/*")):
        path.rename(flat / "val" / path.name)
    for name in NAMES:
        (flat / "val" / name).rmdir()
    for name in ("val_labels.csv", "labels.csv"):
        write(
            flat / name,
            ["ImageId,Class", *(f"{number:03},{NAMES[label]}" for number, label in enumerate(DATA["y_test"]))],
        )
        assert "val holds no class folders: sort its images into some" in refusal(cli, flat)

    write(Path("packed/cifar-100-python.tar.gz"), [])
    assert "unpack cifar-100-python.tar.gz first" in refusal(cli, "packed", "--dataset cifar100")


def test_two_readings_are_both_named_and_each_can_be_chosen(cli):
    root = NAMED["lists over class folders"](Path("data"), DATA, NAMES)
    for one, other in (("train", "test"), ("test", "train")):
        shutil.copy(root / f"{one}.txt", root / f"{other}2.txt")
    assert all(f"--data data/{name}" in refusal(cli, root) for name in ("train.txt", "train2.txt"))
    assert [found(cli, root / name)["train"] for name in ("train.txt", "train2.txt")] == [60, 36]


def test_a_split_is_never_ignored_or_taken_for_classes(cli):
    root = NAMED["lists over class folders"](Path("half"), DATA, NAMES)
    (root / "train.txt").unlink()
    assert "test.txt lists one split" in refusal(cli, root)
    message = refusal(cli, in_folders("{split}/{name}", train="seen", test="holdout")(Path("odd"), DATA, NAMES))
    assert all(part in message for part in ("'holdout', 'seen'", "as splits of the classes 'n 00'"))
    tens = write_folders("tens", arrays([5] * 10), NAMES)
    assert "has test images of its own" in refusal(cli, tens / "train", "--dataset cifar10")
    assert "is one split of" in cli("data", tens / "train").err


def test_classes_called_train_and_test_are_classes(cli):
    root = write_folders("data", arrays([5] * 3), ["bus", "contest", "train"]) / "train"
    assert found(cli, root)["classes"] == ["bus", "contest", "train"]


@pytest.mark.parametrize(
    ("target", "message"), [("..", "in a cycle"), (".", "in a cycle"), ("/", "in a cycle"), ("gone", "leads nowhere")]
)
def test_a_bad_link_ends_with_a_message(cli, target, message):
    (write_folders("data", DATA, NAMES) / "train/n 03/link").symlink_to(target)
    assert message in refusal(cli, "data")


def test_both_spellings_of_a_class_are_named(cli):
    (write_folders("data", arrays([3] * 2), ["apple", "pear"]) / "train/apple").rename("data/train/Apple")
    assert "no test images of 'Apple', and no training images of 'apple'" in refusal(cli, "data")


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("NA", "line 2: no label ('NA')"),
        ("N 11", "line 2: the label 'N 11' is spelt 'n 11' in"),
        ("n_11", "line 2: the label 'n_11'"),
    ],
)
def test_a_label_that_is_missing_or_spelt_otherwise_names_its_line(cli, label, message):
    listing = NAMED["csv pair"](Path("data"), DATA, NAMES) / "split/train.csv"
    listing.write_text(listing.read_text().replace("n 11", label, 1))
    assert message in refusal(cli, "data")


def test_one_number_in_several_spellings_is_one_class(cli):
    listing = NUMBERED["one csv"](Path("data"), DATA, NAMES)
    clean = found(cli, listing)
    listing.write_text(listing.read_text().replace(",7,", ",7.0,", 1).replace(",7,", ",07,", 1))
    assert found(cli, listing) == clean


@pytest.mark.parametrize("copy", [shutil.copytree, lambda old, new: Path(new).symlink_to(Path(old).absolute())])
def test_a_test_split_that_is_the_training_split_is_refused(cli, copy):
    shutil.rmtree(write_folders("data", DATA, NAMES) / "test")
    copy("data/train", "data/test")
    result = cli(f"run --methods replay --protocol custom_b0_inc6 {QUICK} --data data")
    assert (result.status, "60 of the 60 test images are in both splits" in result.err) == (2, True)
    assert found(cli, "data")["in_both"] == 60


def test_a_few_images_in_both_splits_are_named_and_recorded(cli):
    save(DATA["x_train"][7], write_folders("data", DATA, NAMES), "test/n 00/copy.bmp")
    result = cli(f"run --methods finetune --protocol custom_b0_inc6 {QUICK} --data data")
    assert "test data/test/n 00/copy.bmp is training data/train/n 01/007.png" in result.err
    assert "data: train and test folders of classes, 12 classes, 60 training and 37 test images" in result.err
    assert '"in_both":1' in next(Path("results").glob("runs/*/*/record.json")).read_text()


def listed_as(name, line, header=None):
    return lambda root: in_lists("images/{name}", name, line, header)(root, DATA, NAMES)


def folders_beside(*others, files=()):
    def make(root):
        write_folders(root, DATA, NAMES)
        for other in others:
            shutil.copytree(root / "test", root / other)
        for name, lines in files:
            write(root / name, lines)
        return root

    return make


def npz_of(**changes):
    def make(root):
        root.mkdir()
        np.savez(root / "data.npz", **{key: value for key, value in (DATA | changes).items() if value is not None})
        return root / "data.npz"

    return make


def one_list(place, header, line):
    def make(root):
        listed = tree(root, DATA, NAMES, place)
        lines = [line.format(path=path, name=NAMES[y], split=split) for split in listed for path, y in listed[split]]
        return write(root / "all.csv", [header, *lines])

    return make


def trainval(root):
    (listed_as("meta/{split}.txt", "{path} {label}")(root) / "meta/train.txt").rename(root / "meta/trainval.txt")
    return root


UNSPLIT = {"x_train": None, "y_train": None, "x": DATA["x_train"], "y": DATA["y_train"]}


@pytest.mark.parametrize(
    "make",
    [
        listed_as("{split}.csv", "{path},{name}"),
        listed_as("{split}.csv", "{path},{name}", "image_path,species"),
        listed_as("{split}.txt", "/{path} F/A-{label}", "path label"),
        trainval,
        folders_beside(*"abcdefg"),
        folders_beside("test_hard", "train_aug"),
        folders_beside(files=[("broken.npz", ["?"]), ("mistakes.csv", ["path,label", "test/n 00/000.png,n 00"])]),
        npz_of(**UNSPLIT),
        npz_of(class_names=np.array([f"é{number}".encode() for number in range(12)])),
        one_list("{name}/{split}", "path,label", "{path},{name}"),
        one_list("{name}", "filepaths,labels,data set", "{path},{name},{split}"),
    ],
)
def test_other_ways_to_give_a_split(cli, make):
    row = found(cli, make(Path("data")))
    assert (len(row["classes"]), row["train"], row["test"]) == (12, 60, 36)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (listed_as("{split}.jsonl", '["{path}", {label}]'), "lists one split"),
        (listed_as("{split}.txt", "{path} {label} 0"), "is more than a label"),
        (npz_of(**UNSPLIT, x_test=None, y_test=None, split=np.zeros(60)), "gives its split in 'split'"),
        (npz_of(classes=np.array(NAMES).repeat(5)), "repeats its class names"),
        (one_list("{name}", "path,label,is_train", "{path},{name},1"), "marks its split with a flag"),
    ],
)
def test_a_split_or_label_that_cannot_be_read_is_not_passed_over(cli, make, message):
    assert message in refusal(cli, make(Path("data")))


def test_lists_beside_a_folder_of_classes_do_not_replace_it_silently(cli):
    listed_as("{split}.txt", "{stem}.png {label}")(Path("other"))
    shutil.copytree("other/images", "mine")
    assert found(cli, "mine")["layout"] == "one folder of classes"
    write(
        Path("mine/checked.csv"), ["path,label", *(f"{NAMES[y]}/{file},{y}" for _, y, file in rows(DATA, "train")[:10])]
    )
    assert "can be read in two ways" in refusal(cli, "mine")


def test_classes_that_sound_like_splits(cli):
    names = ["bus", "test_tube", "train"]
    assert found(cli, write_folders("data", arrays([5] * 3), names) / "train")["classes"] == names


def test_parquet_shards_are_neither_mixed_nor_missing(cli):
    shards = NAMED["hub"](Path("hub"), DATA, NAMES) / "data"
    shutil.copy(shards / "validation-00001-of-00002.parquet", shards / "validation_corrupted.parquet")
    assert found(cli, "hub")["test"] == 36
    (shards / "train-00000-of-00002.parquet").unlink()
    assert "is one of 2 shards, and 1 are there" in refusal(cli, "hub")
