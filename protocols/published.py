"""Figures quoted from papers. None of them was measured by this project."""

import csv
from importlib.resources import files

from cilbench.protocols.values import Value


class Published(Value):
    method: str
    title: str
    protocol: str
    params_millions: float | None
    last: float | None
    avg: float | None
    backbone: str
    augmentation: str
    exemplars: str
    source: str

    @property
    def conditions(self) -> str:
        return f"{self.backbone}, augmentation {self.augmentation}, exemplars {self.exemplars}"


def published_figures() -> list[Published]:
    lines = files("cilbench.protocols").joinpath("published.csv").read_text("utf-8").splitlines()
    return [
        Published.model_validate({name: text or None for name, text in row.items()}) for row in csv.DictReader(lines)
    ]
