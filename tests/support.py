"""Small data, and ways into the engine, for several test files."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import cilbench
from cilbench.engine.conditions import Conditions
from cilbench.engine.growth import build, grow
from cilbench.engine.loop import TaskLoop
from cilbench.methods import Protocol
from cilbench.methods.core.registry import built_in, built_in_modules
from cilbench.methods.parts.vit import STANDARD_VIT
from cilbench.planning.pretrained import for_timm
from cilbench.protocols.datasets import DATASETS, custom_dataset
from cilbench.protocols.schedule import Schedule
from cilbench.records.record import finished_records
from cilbench.reuse.first_tasks import unsaved_state

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
ON_CPU = Conditions(0, CPU)
METHODS = list(built_in_modules())
VIT_METHODS = ["l2p", "dualprompt", "coda-prompt", "aper", "ease", "slca", "inflora"]
QUICK = "--backbone resnet8 --epochs-scale 0.01 --device cpu"


def lean(method):
    """The published widths of the ridge methods take gigabytes, and SLCA's draws hundreds of small batches."""
    smaller = {"ranpac": {"width": 40}, "acil": {"width": 40}, "slca": {"draws": 5}}.get(method, {})
    return {f"{method}.{name}": value for name, value in smaller.items()}


def small_backbone(method):
    return "vit-toy" if method in VIT_METHODS else "resnet8"


def coloured(sizes, side, seed):
    """Noise about one colour for each class."""
    colours = np.random.default_rng(0).integers(40, 215, (len(sizes), 1, 1, 3))
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).integers(-40, 40, (len(labels), side, side, 3))
    return (colours[labels] + noise).astype(np.uint8), labels


def arrays(sizes, side=8):
    (x_train, y_train), (x_test, y_test) = coloured(sizes, side, 1), coloured([3] * len(sizes), side, 2)
    return {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}


def write_npz(path, sizes, side=8):
    np.savez(path, **arrays(sizes, side))
    return path


def write_folders(root, data, names="abcdefgh", test="test", save=None):
    for split, folder in (("train", "train"), ("test", test)):
        for number, (pixels, label) in enumerate(zip(data[f"x_{split}"], data[f"y_{split}"], strict=True)):
            path = Path(root, folder, names[label], f"{number:03}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            (save or Image.Image.save)(Image.fromarray(pixels), path)
    return Path(root)


def write_cub(root, classes, per_class):
    """CUB's layout, with images of mixed sizes. Every second image is a training image."""
    rng, files = np.random.default_rng(0), {"images": [], "image_class_labels": [], "train_test_split": []}
    names = [f"{label + 1:03}.Bird" for label in range(classes)]
    for number in range(classes * per_class):
        label = number // per_class
        path = Path(root, "images", names[label], f"{number:05}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(*rng.integers(66, 90, 2), 3), dtype=np.uint8)).save(path)
        for lines, value in zip(files.values(), (f"{names[label]}/{path.name}", label + 1, number % 2), strict=True):
            lines.append(value)
    for name, lines in (files | {"classes": names}).items():
        Path(root, f"{name}.txt").write_text("".join(f"{key} {line}\n" for key, line in enumerate(lines, start=1)))
    return Path(root)


def protocol_of(name, classes=6, side=8, **changes):
    schedule = Schedule.parse(name)
    dataset = DATASETS.get(schedule.dataset) or custom_dataset(classes, side, 0, 0)
    return Protocol.standard(schedule, dataset).model_copy(update=changes)


def on_standard_vit(protocol):
    return for_timm(protocol.model_copy(update={"backbone": STANDARD_VIT}), None)


def grown(name, protocol, tasks, settings=None, device=CPU):
    """A method at the start of its last task, untrained."""
    kind = built_in(name)
    if kind.needs_vit and "vit" not in protocol.backbone:
        protocol = protocol.model_copy(update={"backbone": "vit-toy"})
    method = build(
        kind,
        kind.defaults(protocol).overridden(
            settings or {key.partition(".")[2]: value for key, value in lean(name).items()}, name
        ),
        protocol,
        Conditions(0, device),
    )
    for task in protocol.tasks[:tasks]:
        grow(method, task, Conditions(0, device))
    return method


def weights(folder):
    return torch.load(Path(folder, "model.pt"), weights_only=True)["method"]


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def outcomes(out):
    """Everything about the finished runs that must not depend on how they were executed."""
    found = {}
    for record in finished_records(Path(out)):
        folder = record.setup.folder(Path(out))
        losses = [line.partition('"step"')[2] for line in (folder / "metrics.jsonl").read_text().splitlines()]
        final = {name: tensor.flatten().tolist() for name, tensor in weights(folder).items()}
        found[record.setup.key] = (
            [(task.head, task.nme, task.footprint) for task in record.tasks],
            losses,
            hash(str(final)),
        )
    return found


def start(command, *arguments, **options):
    """The command line in a process of its own."""
    words = [sys.executable, "-m", "cilbench", *command.split(), *map(str, arguments)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def close(actual, expected, tolerance=1e-5):
    actual = torch.as_tensor(actual).detach()
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), atol=tolerance, rtol=0)


def tensor(values, **options):
    return torch.tensor(values, dtype=torch.float32, **options)


def unregistered_learning(method, data, monkeypatch, **options):
    """Trains the method, and names what it then holds that a fresh one with its `state_dict` does not."""
    loops, run = [], TaskLoop.run
    monkeypatch.setattr(TaskLoop, "run", lambda loop, watcher: (loops.append(loop), run(loop, watcher)))
    frame = cilbench.run(method, "custom_b3_inc2", data=data, backbone="resnet8", epochs_scale=0.01, **options)
    trained, fresh = unsaved_state(loops[0].method), unsaved_state(cilbench.load(frame.folder[0], True).method)
    # Addresses differ between any two objects.
    return {name for name, _ in trained.items() ^ fresh.items() if " at 0x" not in trained.get(name, "")}


def mlflow_client(uri):
    import mlflow  # only after conftest has switched its telemetry off

    return mlflow.MlflowClient(uri)
