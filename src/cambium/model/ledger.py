"""Which photos a model has learnt: their hashes, classes and features, but no pixels."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cambium.data.images import ImageSet
from cambium.data.sources import ID_BYTES
from cambium.store import fingerprints
from cambium.store.chunks import Chunk, join

BLOCK_ROWS = 2048  # an update writes only the blocks that it changes
GROUPS = ("ledger", "ledger-labels")


@dataclass(frozen=True, eq=False)
class Ledger:
    """It never changes: each edit gives a new ledger, which shares the untouched blocks."""

    blocks: tuple[Chunk, ...] = ()
    """Each has `ids` (n, 16) and `features` (n, D). D is 0 for methods that cannot use them."""
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    removed: frozenset[bytes] = frozenset()
    """Photos that were removed, alone or with their class, and must not be learnt again unasked."""
    origins: frozenset[str] = frozenset()
    """A mark of the first photos of each model that went into this one."""
    unlisted: frozenset[str] = frozenset()
    """The origins whose photos are in the statistics but not in the ledger."""

    @classmethod
    def from_groups(
        cls, groups: Mapping[str, Sequence[Chunk]], origins: Iterable[str], unlisted: Iterable[str]
    ) -> Self:
        blocks, rest = tuple(groups[GROUPS[0]]), join(groups[GROUPS[1]])
        labels, removed = rest["labels"].long().numpy(), frozenset(_unpacked(rest["removed"]))
        return cls(blocks, labels, removed, frozenset(origins), frozenset(unlisted))

    def groups(self) -> dict[str, Sequence[Chunk]]:
        rest = {"labels": torch.tensor(self.labels).int(), "removed": _packed(sorted(self.removed))}
        return dict(zip(GROUPS, (self.blocks, [Chunk(rest)]), strict=True))

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def ids(self) -> Tensor:
        return torch.cat([_packed([]), *(block.tensors["ids"] for block in self.blocks)])

    @property
    def ranks(self) -> np.ndarray:
        """A number for each photo that orders them at random, however they were learnt."""
        return _ranks(self.ids)

    def counts(self, classes: int) -> np.ndarray:
        return np.bincount(self.labels, minlength=classes)

    def rows_of(self, ids: Sequence[bytes]) -> dict[bytes, list[int]]:
        """Only a benchmark, which never drops a copy, can give a photo several rows."""
        near, wanted = np.flatnonzero(np.isin(self.ranks, _ranks(_packed(ids)))), set(ids)
        found = defaultdict(list)
        for row, image_id in zip(near.tolist(), self.ids_at(near), strict=True):
            if image_id in wanted:
                found[image_id].append(row)
        return dict(found)

    def ids_at(self, rows: np.ndarray) -> list[bytes]:
        return _unpacked(self.ids[torch.tensor(rows)])

    def features(self, rows: np.ndarray) -> Tensor:
        like = self.blocks[0].tensors["features"]
        found = like.new_empty(len(rows), like.shape[1])
        for block, positions, inside in self._locate(rows):
            found[positions] = self.blocks[block].tensors["features"][inside]
        return found

    def added(self, ids: Sequence[bytes], labels: np.ndarray, features: Tensor) -> Self:
        blocks, new = self.blocks, {"ids": _packed(ids), "features": features}
        if blocks and len(blocks[-1].tensors["ids"]) < BLOCK_ROWS:
            new = {name: torch.cat([blocks[-1].tensors[name], t]) for name, t in new.items()}
            blocks = blocks[:-1]
        for start in range(0, len(new["ids"]), BLOCK_ROWS):
            blocks += (Chunk({name: t[start : start + BLOCK_ROWS] for name, t in new.items()}),)
        return replace(
            self,
            blocks=blocks,
            labels=np.concatenate([self.labels, labels]),
            removed=self.removed.difference(ids),
            origins=self.origins or frozenset({_mark(ids)}),
        )

    def streamed(self, images: ImageSet) -> Self:
        """After photos that were learnt but are not listed."""
        origins = self.origins or frozenset({_mark(images.ids)})
        return replace(self, origins=origins, unlisted=self.unlisted | origins)

    def without(self, rows: np.ndarray) -> Self:
        blocks = list(self.blocks)
        for block, _, inside in self._locate(rows):
            tensors = blocks[block].tensors
            kept = torch.ones(len(tensors["ids"]), dtype=torch.bool).index_fill_(0, inside, False)
            blocks[block] = Chunk({name: t[kept] for name, t in tensors.items()})
        filled = tuple(block for block in blocks if len(block.tensors["ids"]))
        return replace(self, blocks=filled, labels=np.delete(self.labels, rows))

    def _locate(self, rows: np.ndarray) -> Iterable[tuple[int, Tensor, Tensor]]:
        """For each block with any of the rows: their positions in `rows`, and in the block."""
        starts = np.cumsum([0, *(len(block.tensors["ids"]) for block in self.blocks)])
        owners = np.searchsorted(starts, rows, side="right") - 1
        for block in np.unique(owners).tolist():
            positions = np.flatnonzero(owners == block)
            yield block, torch.tensor(positions), torch.tensor(rows[positions] - starts[block])


def _mark(ids: Sequence[bytes]) -> str:
    return fingerprints.of_tensors({"ids": _packed(sorted(ids))})[:16]


def _packed(ids: Sequence[bytes]) -> Tensor:
    return torch.tensor(np.frombuffer(b"".join(ids), np.uint8).reshape(-1, ID_BYTES))


def _unpacked(ids: Tensor) -> list[bytes]:
    content = ids.numpy().tobytes()
    return [content[start : start + ID_BYTES] for start in range(0, len(content), ID_BYTES)]


def _ranks(ids: Tensor) -> np.ndarray:
    return np.frombuffer(ids.numpy().tobytes(), "<u8")[:: ID_BYTES // 8]
