"""Writes one dataset in each of the layouts that people have. Each writer returns what to pass as `--data`."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image
from pyarrow import parquet

SPLITS = ("train", "test")


def rows(data, split):
    """Each image with its label and a file name that is unique and keeps its order."""
    pairs = zip(data[f"x_{split}"], data[f"y_{split}"].tolist(), strict=True)
    return [(image, label, f"{split[1]}{number:04}.png") for number, (image, label) in enumerate(pairs)]


def save(image, *parts):
    (path := Path(*parts)).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def tree(root, data, names, place):
    """`place` spells an image's folder, with {split} and {name}. Returns each split's (relative path, label) pairs."""
    listed = {}
    for split in SPLITS:
        for image, label, file in rows(data, split):
            save(image, root, path := f"{place.format(split=split, name=names[label])}/{file}")
            listed.setdefault(split, []).append((path, label))
    return listed


def in_folders(place, **renames):
    def writer(root, data, names):
        tree(root, data, names, place)
        for old, new in renames.items():
            (root / old).rename(root / new)
        return root

    return writer


def unlabelled(root):
    save(np.full((8, 8, 3), 99, np.uint8), root, "0.png")


def annotated_val(root, data, names):
    tree(root, data | {"x_test": [], "y_test": np.array([])}, names, "{split}/{name}/images")
    for image, _, file in rows(data, "test"):
        save(image, root, "val/images", file)
    write(
        root / "val/val_annotations.txt",
        [f"{file}\t{names[label]}\t0\t0\t7\t7" for _, label, file in rows(data, "test")],
    )
    write(root / "wnids.txt", names[::-1])
    unlabelled(root / "test/images")
    return root


def sorted_val(root, data, names):
    in_folders("{split}/{name}/images", test="val")(root, data, names)
    unlabelled(root / "test/images")
    return root


def in_lists(place, name, line, header=None):
    """`name` spells each list's path, and `line` its lines."""

    def writer(root, data, names):
        for split, listed in tree(root, data, names, place).items():
            spelt = [
                line.format(path=path, file=Path(path).name, stem=path[:-4].partition("/")[2], label=y, name=names[y])
                for path, y in listed[::-1]
            ]
            write(root / name.format(split=split), [*filter(None, [header]), *spelt])
        return root

    return writer


def one_csv(root, data, names):
    listed = tree(root, data, names, "{split}")
    return write(
        root / "all.csv", ["path,label,split", *(f"{p},{y},{split}" for split in SPLITS for p, y in listed[split])]
    )


def csv_through_split_folders(root, data, names):
    listed = tree(root, data, names, "{split}")
    write(
        root / "metadata.csv", ["file_name,label", *(f"{p},{names[y]}" for split in SPLITS for p, y in listed[split])]
    )
    return root


def medical_npz(root, data, names):
    root.mkdir()
    arrays = {f"{split}_images": data[f"x_{split}"] for split in SPLITS} | {"val_images": data["x_train"] // 2}
    arrays |= {f"{split}_labels": data[f"y_{split}"][:, None] for split in SPLITS} | {"val_labels": data["y_train"]}
    np.savez_compressed(root / "scans.npz", **arrays)
    return root / "scans.npz"


def npz_counting_from_one(root, data, names):
    root.mkdir()
    np.savez(root / "data.npz", **{key: value + (key[0] == "y") for key, value in data.items()}, class_names=names)
    return root


def hub(root, data, names):
    def encoded(image):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    described = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    (root / "data").mkdir(parents=True)
    every = {"train": rows(data, "train"), "validation": rows(data, "test"), "test": [(data["x_test"][0], -1, "")] * 2}
    for split, own in every.items():
        for shard, part in enumerate((own[:1], own[1:])):
            table = pyarrow.table({"img": [encoded(row[0]) for row in part], "label": [row[1] for row in part]})
            parquet.write_table(
                table.replace_schema_metadata(described), root / f"data/{split}-0000{shard}-of-00002.parquet"
            )
    return root


def cub(root, data, names):
    inner = root / "CUB_200_2011/CUB_200_2011"
    listed = [(*row, split) for split, own in tree(inner / "images", data, names, "{name}").items() for row in own]
    columns = {
        "images": [path for path, _, _ in listed],
        "image_class_labels": [label + 1 for _, label, _ in listed],
        "train_test_split": [int(split == "train") for _, _, split in listed],
        "classes": names,
    }
    for name, values in columns.items():
        write(inner / f"{name}.txt", [f"{key} {value}" for key, value in enumerate(values, start=1)])
    tree(root / "segmentations", data, names, "{name}")
    return root


def cub_images_folder(root, data, names):
    return cub(root, data, names) / "CUB_200_2011/CUB_200_2011/images"


def linked(root, data, names):
    tree(root / "disk", data, names, "{split}/{name}")
    for split in SPLITS:
        for name in names:
            (root / "net" / split / name).mkdir(parents=True)
            (root / "net" / split / name / "more").symlink_to((root / "disk" / split / name).absolute())
    return root / "net"


NAMED = {
    "class folders": in_folders("{split}/{name}"),
    "other names": in_folders("{split}/{name}", train="Training Set", test="valid2017"),
    "wrapped": in_folders("archive/seg_{split}/seg_{split}/{name}"),
    "splits inside classes": in_folders("{name}/{split}"),
    "annotated val": annotated_val,
    "sorted val": sorted_val,
    "lists over class folders": in_lists("{name}", "{split}.txt", "{path} {label}"),
    "lists without labels or suffixes": in_lists("images/{name}", "meta/{split}.txt", "{stem}"),
    "csv pair": in_lists("images", "split/{split}.csv", "{file},{name}", header="filename,label"),
    "csv through split folders": csv_through_split_folders,
    "npz from 1": npz_counting_from_one,
    "hub": hub,
    "cub": cub,
    "cub's images": cub_images_folder,
    "linked": linked,
}
NUMBERED = {
    "lists over flat folders": in_lists("{split}", "{split}_list.txt", "{path}\t{label}"),
    "bare names": in_lists("{split}", "{split}.txt", "{file} {label}"),
    "one csv": one_csv,
    "medical": medical_npz,
}
"""These keep no names."""
