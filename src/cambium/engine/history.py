"""The mean of every loss term, per stage, phase and epoch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class History:
    """Sums stay on the device until they are read, so that a step never waits for them."""

    def __init__(self) -> None:
        self._epochs: dict[tuple[int, str, int], dict[str, tuple[Tensor, int]]] = {}

    def add(self, when: tuple[int, str, int], terms: Mapping[str, Tensor], images: int) -> None:
        sums = self._epochs.setdefault(when, {})
        for name, value in terms.items():
            total, count = sums.get(name) or (value.new_zeros((), dtype=torch.float32), 0)
            sums[name] = (total.add_(value, alpha=images), count + images)

    def of_stage(self, stage: int) -> list[dict[str, Any]]:
        return [
            {
                "phase": phase,
                "epoch": epoch,
                "losses": {name: float(total) / count for name, (total, count) in sums.items()},
            }
            for (index, phase, epoch), sums in self._epochs.items()
            if index == stage
        ]

    def clear(self) -> None:
        self._epochs.clear()
