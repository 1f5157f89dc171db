"""Replay memories: a store of whole images, and a reservoir of tensors from a stream."""

from collections.abc import Iterable, Iterator
from itertools import count, pairwise, takewhile
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cambium.data.decoding import raw_pixels
from cambium.data.images import ImageSet
from cambium.data.metadata import without_metadata
from cambium.data.sources import ArraySource, Source
from cambium.data.transfers import to_device
from cambium.data.view import View
from cambium.engine.state import VariableState, padded_like

Policy = Literal["reservoir", "balanced"]
FIRST_ROWS = 8192  # a larger memory is allocated by doubling, so an ample capacity costs nothing


class ImageMemory(VariableState):
    """A store of labelled images that is saved with the method.

    It owns their bytes, so the original files may disappear. They are kept without metadata, end
    to end in one block for each addition.

    Example:
        ```python
        self.memory.add(stage.images)
        trainer.fit(loss, self.memory.images(stage.images.view).augmented())
        ```
    """

    def __init__(self) -> None:
        super().__init__(labels=torch.zeros(0, dtype=torch.int64))

    def __len__(self) -> int:
        return len(self.tensors["labels"])

    def add(self, images: ImageSet) -> None:
        """Store these images too."""
        self._add_block(_bare_files(images))
        self.tensors["labels"] = torch.cat([self.tensors["labels"], torch.tensor(images.labels)])

    def replace(self, images: ImageSet) -> None:
        """Store these images alone. They may come from this memory."""
        files = _bare_files(images)
        for block in self._blocks():
            del self.tensors[f"bytes{block}"], self.tensors[f"ends{block}"]
        self._add_block(files)
        self.tensors["labels"] = torch.tensor(images.labels)

    def images(self, view: View) -> ImageSet:
        """Return the stored images. Later changes to the memory do not reach the result."""
        sources: list[Source] = []
        for block in self._blocks():
            content = self.tensors[f"bytes{block}"].numpy()
            for start, end in pairwise([0, *self.tensors[f"ends{block}"].tolist()]):
                name = f"stored image {len(sources)}"
                file = content[start:end]
                pixels = raw_pixels(file)
                if pixels is not None and pixels.dtype == np.uint8:
                    sources.append(ArraySource(name, pixels))
                else:
                    sources.append(Source(name, file.tobytes))
        return ImageSet(sources, self.tensors["labels"].numpy().copy(), (), view)

    def _blocks(self) -> list[int]:
        return list(takewhile(lambda block: f"ends{block}" in self.tensors, count()))

    def _add_block(self, files: list[bytes]) -> None:
        block = len(self._blocks())
        self.tensors[f"bytes{block}"], self.tensors[f"ends{block}"] = packed_files(files)


def packed_files(files: list[bytes]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the files' bytes end to end, and where each of them ends."""
    content = np.frombuffer(bytearray().join(files), np.uint8)
    return torch.from_numpy(content), torch.tensor(np.cumsum(list(map(len, files)), dtype=int))


def _bare_files(images: ImageSet) -> list[bytes]:
    return [without_metadata(source.read()) for source in images.sources]


class Reservoir(VariableState):
    """A fixed-size sample of a stream of named tensors, which is saved with the method.

    Args:
        capacity: The most items that it holds. After n offers, each is held with probability
            capacity / n (Vitter, 1985).
        policy: `balanced` admits items at that rate too, but evicts from a largest class, by
            their `labels` (Buzzega et al., 2020, "Rethinking Experience Replay").

    Example:
        ```python
        self.memory.offer(rng, pixels=batch.decoded, labels=batch.labels)
        replayed = self.memory.sample(32, rng)["pixels"]
        ```
    """

    def __init__(self, capacity: int, policy: Policy = "reservoir") -> None:
        super().__init__(offered=torch.tensor(0))
        self.capacity = capacity
        self.policy = policy
        self.restored()

    def restored(self) -> None:
        self.offered = int(self.tensors["offered"])

    def __len__(self) -> int:
        return min(self.offered, self.capacity)

    def offer(self, rng: np.random.Generator, **items: Tensor) -> None:
        """Offer one item for each row of the tensors. Narrower stored rows are padded with 0."""
        before = self.offered
        count = next(iter(items.values())).shape[0]
        self.offered = before + count
        self.tensors["offered"].fill_(self.offered)
        admitted = {}
        for number, draw in enumerate(rng.random(count).tolist(), before):
            slot = number if number < self.capacity else int(draw * (number + 1))
            if slot < self.capacity:
                admitted[number - before] = slot
        if not admitted:
            return
        slots: Iterable[int] = admitted.values()
        if self.policy == "balanced":
            slots = self._balanced(items["labels"], list(admitted), before, rng)
        latest = dict(zip(slots, admitted, strict=True))
        for name, values in items.items():
            store = self._room(name, values)
            if len(latest) == 1:  # a stream's usual case, at a fifth of the cost
                store[next(iter(latest))] = values[next(iter(latest.values()))]
            else:
                places, rows = to_device(torch.tensor([*latest.items()]), store.device).unbind(1)
                store.index_copy_(0, places, values.index_select(0, rows))

    def sample(self, count: int, rng: np.random.Generator) -> dict[str, Tensor]:
        """Draw at most `count` different items."""
        held = len(self)
        return self.at(torch.from_numpy(rng.choice(held, min(count, held), replace=False)))

    def at(self, slots: Tensor) -> dict[str, Tensor]:
        """Return the items in these slots."""
        return {
            name: values.index_select(0, to_device(slots, values.device))
            for name, values in self.tensors.items()
            if values.ndim
        }

    def _balanced(
        self, labels: Tensor, admitted: list[int], before: int, rng: np.random.Generator
    ) -> Iterator[int]:
        """Yield a slot for each admitted row, evicting from a largest class when full."""
        held = self._room("labels", labels).cpu().numpy().copy()
        for row, label in zip(admitted, labels.cpu().numpy()[admitted], strict=True):
            slot = before + row if before + row < self.capacity else _of_a_largest_class(held, rng)
            held[slot] = label
            yield slot

    def _room(self, name: str, values: Tensor) -> Tensor:
        """Return the tensor of this name, enlarged or moved if these values need it."""
        store = self.tensors.get(name)
        fits = store is not None and store.shape[0] >= len(self) and store.device == values.device
        if store is None or not fits or store.shape[1:] != values.shape[1:]:
            rows = min(self.capacity, max(FIRST_ROWS, 2 * len(self)))
            self.tensors[name] = padded_like(values.new_empty(rows, *values.shape[1:]), store)
        return self.tensors[name]


def greedily_balanced(labels: np.ndarray, capacity: int, rng: np.random.Generator) -> np.ndarray:
    """Return the positions that GDumb's sampler keeps of a stream with these labels."""
    kept = np.arange(min(capacity, len(labels)))
    held = labels[kept]
    counts = np.bincount(held, minlength=labels.max() + 1).tolist()
    seen = set(held.tolist())
    for position, label in enumerate(labels[capacity:].tolist(), capacity):
        seen.add(label)
        if counts[label] < capacity // len(seen) or not counts[label]:
            slot = _of_a_largest_class(held, rng)
            counts[held[slot]] -= 1
            counts[label] += 1
            kept[slot] = position
            held[slot] = label
    return kept


def _of_a_largest_class(labels: np.ndarray, rng: np.random.Generator) -> int:
    counts = np.bincount(labels)
    slots = np.flatnonzero(counts[labels] == counts.max())
    return int(slots[rng.integers(len(slots))])
