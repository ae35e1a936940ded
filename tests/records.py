"""Made-up records, for testing what reads them."""

from pathlib import Path

from support import protocol_of

from cilbench.protocols.datasets import DATASETS
from cilbench.protocols.memory import Footprint
from cilbench.protocols.metrics import Accuracy
from cilbench.records.record import DataSetup, MethodSetup, Record, Setup, TaskResult


def write_record(method, last, seed=1, protocol="cub_b100_inc100", title=None, code="c", changed=None, **changes):
    """Every task but the last scores 90."""
    started = changes.pop("started", "2027-01-01")
    conditions = protocol_of(protocol, **changes.pop("conditions", {}))
    facts = DATASETS.get(conditions.dataset, DATASETS["digits"])
    data = {"name": None, "split": "a split", "validation": False, "fingerprint": "f"}
    data |= {"train_images": facts.train_images, "test_images": facts.test_images} | changes.pop("data", {})
    described = {"headline": "head", "source": "s", "settings": changed or {}, "changed": changed or {}, "tuned": False}
    setup = Setup(
        method=MethodSetup(name=method, title=title or method.upper(), code=code, **described),
        protocol=conditions,
        data=DataSetup(**data),
        seed=seed,
        **{"epochs_scale": 1, "precision": "float32", "order_seed": None} | changes,
    )
    sizes = {"model_bytes": 2**21, "exemplars": 0, "exemplar_bytes": 0, "statistic_bytes": 2**20, "training_bytes": 0}
    tasks = [
        TaskResult(
            classes=task.classes,
            head=Accuracy(top1=score, top5=None, old=score, new=score, by_task=(score,) * (task.index + 1)),
            nme=None,
            footprint=Footprint(params=1_230_000, backbone_params=1_000_000, **sizes),
            stages=(),
            herding_seconds=1,
            evaluation_seconds=1,
        )
        for task in conditions.tasks
        for score in [last if task.classes == conditions.classes else 90]
    ]
    record = Record(
        status="running", setup=setup, command=f"run {method}", class_names=(), started=started, environment={}
    )
    record.finished(tasks).save(setup.folder(Path("results")))
    return setup.folder(Path("results"))
