"""Memories of examples. They own their pixels, so the original files may disappear."""

from functools import partial

import numpy as np
import torch

from cambium.data.images import ImageSet
from cambium.data.sources import Source
from cambium.data.view import View
from cambium.engine.state import VariableState


class ImageMemory(VariableState):
    """Numbered slots, each with a label and an image as the bytes of its file, unaugmented."""

    def __init__(self) -> None:
        super().__init__(labels=torch.zeros(0, dtype=torch.int64))

    def __len__(self) -> int:
        return len(self.tensors["labels"])

    def put(self, slot: int, source: Source, label: int) -> None:
        """Overwrites a slot, or appends if it is the next one."""
        if slot == len(self):
            self.tensors["labels"] = torch.cat([self.tensors["labels"], torch.tensor([label])])
        self.tensors["labels"][slot] = label
        self.tensors[f"file{slot}"] = _file(source)

    def replace(self, images: ImageSet) -> None:
        files = {f"file{slot}": _file(source) for slot, source in enumerate(images.sources)}
        others = {name: t for name, t in self.tensors.items() if not name.startswith("file")}
        self.tensors = others | files | {"labels": torch.tensor(images.labels)}

    def images(self, view: View, slots: np.ndarray | None = None) -> ImageSet:
        """Later changes to the memory do not reach the result."""
        slots = np.arange(len(self)) if slots is None else slots
        sources = [
            Source(f"stored image {slot}", partial(_bytes, self.tensors[f"file{slot}"]))
            for slot in slots.tolist()
        ]
        return ImageSet(sources, self.tensors["labels"].numpy()[slots], (), view)


class Reservoir(ImageMemory):
    """After n offers, each is held with probability capacity / n (Vitter, 1985)."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.tensors["offered"] = torch.tensor(0)

    @property
    def offered(self) -> int:
        return int(self.tensors["offered"])

    def offer(self, images: ImageSet, rng: np.random.Generator) -> None:
        for source, label in zip(images.sources, images.labels.tolist(), strict=True):
            slot = len(self) if len(self) < self.capacity else int(rng.integers(self.offered + 1))
            if slot < self.capacity:
                self.put(slot, source, label)
            self.tensors["offered"] += 1

    def sample(self, count: int, view: View, rng: np.random.Generator) -> ImageSet:
        return self.images(view, rng.choice(len(self), min(count, len(self)), replace=False))


def _file(source: Source) -> torch.Tensor:
    return torch.frombuffer(bytearray(source.read()), dtype=torch.uint8)


def _bytes(file: torch.Tensor) -> bytes:
    return file.numpy().tobytes()
