"""The mean of every loss term and logged value, per stage, phase and epoch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Key = tuple[str, str]
"""The kind of a value, "losses" or "logged", and its name."""


class History:
    """A record of training. Sums stay on the device until read, so that no step waits for them."""

    def __init__(self) -> None:
        self._epochs: dict[tuple[int, str, int], dict[Key, tuple[Tensor, int]]] = {}
        self.reduced_micro_batch: int | None = None
        """The smallest micro-batch size that running out of memory forced, if it did."""

    def add(
        self,
        when: tuple[int, str, int],
        terms: Mapping[str, Tensor],
        images: int,
        logged: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Add one update's means over `images` images to a stage, phase and epoch."""
        sums = self._epochs.setdefault(when, {})
        for kind, values in (("losses", terms), ("logged", logged or {})):
            for name, value in values.items():
                key = (kind, name)
                total, count = sums.get(key) or (value.new_zeros((), dtype=torch.float32), 0)
                sums[key] = (total.add_(value, alpha=images), count + images)

    def record_micro_batch(self, size: int) -> None:
        """Note that running out of memory has forced micro-batches of this size."""
        self.reduced_micro_batch = min(size, self.reduced_micro_batch or size)

    def of_stage(self, stage: int | None = None) -> list[dict[str, Any]]:
        """Return a row for each phase and epoch. Only rows with logged values have "logged".

        Without `stage`, all stages are pooled: a stream's stages are only arrivals of classes.
        """
        pooled: dict[tuple[str, int], dict[Key, tuple[float, int]]] = {}
        for (index, phase, epoch), sums in self._epochs.items():
            if stage not in (None, index):
                continue
            for key, (total, count) in sums.items():
                before = pooled.setdefault((phase, epoch), {}).get(key, (0.0, 0))
                pooled[phase, epoch][key] = (before[0] + float(total), before[1] + count)
        rows = []
        for (phase, epoch), totals in pooled.items():
            row: dict[str, Any] = {"phase": phase, "epoch": epoch, "losses": {}}
            for (kind, name), (value, count) in totals.items():
                row.setdefault(kind, {})[name] = value / count
            rows.append(row)
        return rows

    def clear(self) -> None:
        self._epochs.clear()
        self.reduced_micro_batch = None
