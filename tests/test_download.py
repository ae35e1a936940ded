import dataclasses
import hashlib
import http.server
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from layouts import annotated_val
from support import QUICK, arrays, coloured, write_cub, write_folders

from cilbench.data.readers.locate import open_source
from cilbench.protocols.datasets import DATASETS, Archive


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Packs the folder `packed` and offers it on loopback as a dataset's archive. Returns the list of requests."""
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    def offer(dataset, md5=None, name="data.tar.gz"):
        content = Path(
            shutil.make_archive("data", {"zip": "zip", "tar": "tar", "gz": "gztar"}[name.split(".")[-1]], "packed")
        ).read_bytes()
        archive = Archive(f"http://127.0.0.1:{server.server_port}/{name}", md5 or hashlib.md5(content).hexdigest())
        monkeypatch.setitem(DATASETS, dataset, dataclasses.replace(DATASETS[dataset], archive=archive))
        return requests

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield offer
        server.shutdown()


def write_cifar(classes):
    prefix, folder = ("fine_", "cifar-100-python") if classes == 100 else ("", "cifar-10-batches-py")
    names = (
        ["meta", "train", "test"]
        if classes == 100
        else ["batches.meta", *(f"data_batch_{n}" for n in "12345"), "test_batch"]
    )
    images, labels = coloured([1] * classes, 32, 0)
    content = {
        "data": images.transpose(0, 3, 1, 2).reshape(classes, -1),
        f"{prefix}labels": labels.tolist(),
        f"{prefix}label_names": [f"name{label}" for label in range(classes)],
    }
    Path("packed", folder).mkdir(parents=True)
    for name in names:
        own = content if "test" in name else content | {"data": 255 - content["data"]}
        Path("packed", folder, name).write_bytes(pickle.dumps(own, protocol=2))
    return images


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_is_downloaded_once(classes, serve, cli):
    images = write_cifar(classes)
    requests = serve(f"cifar{classes}")
    assert cli(f"run --methods finetune --protocol cifar{classes}_b0_inc{classes // 2} {QUICK}").status == 0
    for path in (None, Path("packed")):
        source = open_source(f"cifar{classes}", path)
        np.testing.assert_array_equal(source.test.images, images)
        assert source.class_names[2] == "name2"
    assert requests == ["/data.tar.gz"]


def test_both_cub_splits_share_one_download(serve, monkeypatch):
    write_cub("packed/CUB_200_2011", 200, 2)
    requests = serve("cub")
    monkeypatch.setitem(
        DATASETS, "cub-official", dataclasses.replace(DATASETS["cub-official"], archive=DATASETS["cub"].archive)
    )
    splits = [open_source(name, None).split for name in ("cub", "cub-official")]
    assert splits == ["fixed stratified 80/20 split", "official split"]
    assert len(requests) == 1


@pytest.mark.parametrize(("fault", "cause"), [({"md5": "0" * 32}, "MD5"), ({"name": "gone.tar.gz"}, "404")])
def test_a_bad_download_is_refused_and_not_kept(fault, cause, serve, cli):
    write_cifar(10)
    serve("cifar10", **fault)
    result = cli("run --methods finetune --protocol cifar10_b0_inc5")
    assert result.status == 2
    assert cause in result.err
    assert not [path for path in Path("cache/downloads").iterdir() if path.suffix != ".lock"]


@pytest.mark.parametrize(
    ("dataset", "name"), [("tiny-imagenet", "data.zip"), ("imagenet-r", "data.tar"), ("imagenet-a", "data.tar")]
)
def test_the_other_imagenets(dataset, name, serve, cli):
    data, names = arrays([5] * 200), [f"n{label:03}" for label in range(200)]
    if dataset == "tiny-imagenet":
        annotated_val(Path("packed/tiny-imagenet-200"), data, names)
    else:
        write_folders("packed", data | {"x_test": [], "y_test": []}, names).joinpath("train").rename(
            f"packed/{dataset}"
        )
        Path("packed", dataset, "README.txt").write_text("n000 goldfish")
    serve(dataset, name=name)
    (row,) = cli(f"data --dataset {dataset} --format json").rows
    expected = (1000, 600, 64) if dataset == "tiny-imagenet" else (800, 200, 224)
    assert (row["classes"], (row["train"], row["test"], row["side"])) == (names, expected)


def test_a_mistake_or_a_dry_run_downloads_nothing(serve, cli):
    write_cifar(10)
    requests = serve("cifar10")
    assert cli("run --methods create --protocol cifar10_b0_inc5 --set create.bta=1").status == 2
    assert cli("run --methods create --protocol cifar10_b0_inc5 --dry-run").status == 0
    assert requests == []
