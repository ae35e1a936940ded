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
    is_users: bool = False
    """From the user's own file."""

    @property
    def is_on_vit(self) -> bool:
        """Those that we ship are all pre-trained, and so no match for networks trained from scratch."""
        return not self.is_users and self.backbone.startswith("ViT")

    @property
    def conditions(self) -> str:
        named = {"": self.backbone, "augmentation ": self.augmentation, "exemplars ": self.exemplars}
        return ", ".join(name + value for name, value in named.items() if value)


def published_figures() -> list[Published]:
    lines = files("cilbench.protocols").joinpath("published.csv").read_text("utf-8").splitlines()
    return [
        Published.model_validate({name: text or None for name, text in row.items()}) for row in csv.DictReader(lines)
    ]
