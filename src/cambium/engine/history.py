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

    def of_stage(self, stage: int | None = None) -> list[dict[str, Any]]:
        """Without `stage`, of all together: a stream's stages are only arrivals of classes."""
        found: dict[tuple[str, int], dict[str, tuple[float, int]]] = {}
        for (index, phase, epoch), sums in self._epochs.items():
            for name, (total, count) in sums.items() if stage in (None, index) else ():
                before = found.setdefault((phase, epoch), {}).get(name, (0.0, 0))
                found[phase, epoch][name] = (before[0] + float(total), before[1] + count)
        return [
            {
                "phase": phase,
                "epoch": epoch,
                "losses": {n: t / count for n, (t, count) in sums.items()},
            }
            for (phase, epoch), sums in found.items()
        ]

    def clear(self) -> None:
        self._epochs.clear()
