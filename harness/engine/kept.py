"""The numbers that a method keeps with each image. They live exactly as long as the image may be read."""

import numpy as np
import torch
from torch import Tensor

from cilbench.data.transfer import on_device


class KeptValues:
    def __init__(self, width: int, device: torch.device) -> None:
        self.rows = np.empty(0, dtype=int)
        self.values = torch.zeros(0, width, device=device)

    def hold(self, rows: np.ndarray) -> None:
        """Forget all other rows. New ones start at 0."""
        rows = np.unique(rows)
        staying = np.intersect1d(rows, self.rows)
        values = self.read(staying)
        self.rows, self.values = rows, values.new_zeros(len(rows), values.shape[1])
        self.write(staying, values)

    def read(self, rows: np.ndarray) -> Tensor:
        return self.values[self._places(rows)]

    def write(self, rows: np.ndarray, values: Tensor) -> None:
        self.values[self._places(rows)] = values.detach()

    def _places(self, rows: np.ndarray) -> Tensor:
        return on_device(np.searchsorted(self.rows, rows), self.values.device)

    def state_dict(self) -> dict[str, Tensor]:
        return {"rows": torch.tensor(self.rows), "values": self.values}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.rows, self.values = state["rows"].numpy(), state["values"].to(self.values.device)
