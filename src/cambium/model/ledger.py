"""Which photos a model has learnt: their hashes, classes and features, but no pixels."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cambium.data.images import ImageSet
from cambium.data.photo_ids import PhotoKey
from cambium.data.sources import ID_BYTES
from cambium.errors import some
from cambium.tensors import TensorChunk, join_chunks, tensor_fingerprint

log = logging.getLogger(__name__)

BLOCK_ROWS = 2048  # an update writes only the blocks that it changes


def group_names(name: str) -> tuple[str, str]:
    """Return the names of the two groups of tensors that a ledger of this name is saved as."""
    return name, f"{name}-labels"


@dataclass(frozen=True, eq=False)
class Ledger:
    """A list of photos. Each edit gives a new ledger, which shares the untouched blocks."""

    blocks: tuple[TensorChunk, ...] = ()
    """Each has `features` (n, D), and hashes (n, 16) of files, `ids`, and of pixels, `pixel_ids`.

    D is 0 for methods that cannot use features. Before format 3 there were no `pixel_ids`.
    """
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    removed: frozenset[bytes] = frozenset()
    """Both hashes of the photos that were removed, and must not be learnt again unasked."""
    origins: frozenset[str] = frozenset()
    """A mark of the first photos of each model that went into this one."""
    unlisted: frozenset[str] = frozenset()
    """The origins whose photos are in the statistics but not in the ledger."""

    @classmethod
    def from_groups(
        cls, groups: Mapping[str, Sequence[TensorChunk]], name: str, classes: int
    ) -> Self:
        """Return the ledger that was saved under this name, by a model of so many classes."""
        blocks, rest = (groups[group] for group in group_names(name))
        tensors = join_chunks(rest)
        labels, removed = tensors["labels"].long().numpy(), _unpacked(tensors["removed"])
        ledger = cls(tuple(blocks), labels, frozenset(removed))
        is_whole = len(ledger._file_ids) == len(ledger._pixel_ids) == len(labels)
        if not is_whole or len(ledger.counts(classes)) > classes:
            raise ValueError("its photos do not add up")
        return ledger

    def groups(self, name: str) -> dict[str, Sequence[TensorChunk]]:
        rest = {"labels": torch.tensor(self.labels).int(), "removed": _packed(sorted(self.removed))}
        return dict(zip(group_names(name), (self.blocks, [TensorChunk(rest)]), strict=True))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_features(self) -> bool:
        return bool(self.blocks) and self.blocks[0].tensors["features"].shape[1] > 0

    @property
    def ranks(self) -> np.ndarray:
        """A number for each photo that orders them at random, however they were learnt."""
        return _ranks(self._pixel_ids)

    def counts(self, classes: int) -> np.ndarray:
        return np.bincount(self.labels, minlength=classes)

    def rows_of(self, keys: Sequence[PhotoKey]) -> dict[bytes, list[int]]:
        """Return the rows of those of the photos that are listed, by the hash of their pixels.

        A photo can have several, since a benchmark never drops a copy.
        """
        wanted = {image_id: key.pixels for key in keys for image_id in key}
        ranks = _ranks(_packed(list(wanted)))
        near = np.flatnonzero(np.isin(self.ranks, ranks) | np.isin(_ranks(self._file_ids), ranks))
        rows = defaultdict(list)
        for row, key in zip(near.tolist(), self.keys_at(near), strict=True):
            if pixel_id := wanted.get(key.file) or wanted.get(key.pixels):
                rows[pixel_id].append(row)
        return dict(rows)

    def rows_without_pixel_hash(self) -> np.ndarray:
        """Return the rows whose two hashes are one: arrays, and files of an earlier format."""
        return np.flatnonzero(self.ranks == _ranks(self._file_ids))

    def keys_at(self, rows: np.ndarray | None = None) -> list[PhotoKey]:
        chosen = slice(None) if rows is None else torch.tensor(rows)
        files, pixels = _unpacked(self._file_ids[chosen]), _unpacked(self._pixel_ids[chosen])
        return list(map(PhotoKey, files, pixels))

    def was_removed(self, key: PhotoKey) -> bool:
        return not self.removed.isdisjoint(key)

    def features(self, rows: np.ndarray) -> Tensor:
        like = self.blocks[0].tensors["features"]
        found = like.new_empty(len(rows), like.shape[1])
        for block, positions, inside in self._locate(rows):
            found[positions] = self.blocks[block].tensors["features"][inside]
        return found

    def added(self, keys: Sequence[PhotoKey], labels: np.ndarray, features: Tensor) -> Self:
        files = [key.file for key in keys]
        pixels = [key.pixels for key in keys]
        new = {"ids": _packed(files), "pixel_ids": _packed(pixels), "features": features}
        blocks = self.blocks
        if blocks and len(blocks[-1].tensors["ids"]) < BLOCK_ROWS:
            last = blocks[-1].tensors | {"pixel_ids": _pixel_ids_of(blocks[-1])}
            new = {name: torch.cat([last[name], tensor]) for name, tensor in new.items()}
            blocks = blocks[:-1]
        for start in range(0, len(new["ids"]), BLOCK_ROWS):
            blocks += (
                TensorChunk({name: t[start : start + BLOCK_ROWS] for name, t in new.items()}),
            )
        return replace(
            self,
            blocks=blocks,
            labels=np.concatenate([self.labels, labels]),
            removed=self.removed.difference(files, pixels),
            origins=self.origins or frozenset({_mark(files)}),
        )

    def merged_with(self, other: "Ledger", labels: np.ndarray) -> Self:
        """Return this ledger and the other's rows. `labels` renumbers the other's classes."""
        ledger = self
        for start in range(0, len(other), BLOCK_ROWS):
            rows = np.arange(start, min(start + BLOCK_ROWS, len(other)))
            features = other.features(rows)
            if len(ledger) and ledger.has_features != other.has_features:
                ledger, features = ledger._without_features(), features[:, :0]
            ledger = ledger.added(other.keys_at(rows), labels[other.labels[rows]], features)
        return replace(
            ledger,
            removed=self.removed | other.removed,
            origins=self.origins | other.origins,
            unlisted=self.unlisted | other.unlisted,
        )

    def surplus_rows(self, classes: Sequence[str]) -> np.ndarray:
        """Return the rows of a merged ledger that learning in one place would not have given."""
        keys = self.keys_at()
        kept, disputed, unwanted = [], [], 0
        for rows in self.rows_of(keys).values():
            if any(self.was_removed(keys[row]) for row in rows):
                unwanted += 1
            elif len(rows) > 1 and len(labels := set(self.labels[rows].tolist())) > 1:
                disputed.append(" and ".join(classes[label] for label in sorted(labels)))
            else:
                kept.append(rows[0])
        if disputed:
            message = "Left out %d photos that the models label differently: %s."
            log.warning(message, len(disputed), some(sorted(set(disputed))))
        if unwanted:
            log.warning("Left out %d photos that one of the models had removed.", unwanted)
        return np.setdiff1d(np.arange(len(self)), kept)

    def identified(self, keys: Iterable[PhotoKey]) -> Self:
        """Add the hash of their pixels to photos that are known by these files alone."""
        pixels_of = {key.file: key.pixels for key in keys if key.file != key.pixels}
        candidates, blocks = self.rows_without_pixel_hash(), list(self.blocks)
        files = [key.file for key in self.keys_at(candidates)] if pixels_of else []
        rows = candidates[[at for at, file in enumerate(files) if file in pixels_of]]
        hashes = _packed([pixels_of[file] for file in files if file in pixels_of])
        for block, positions, inside in self._locate(rows):
            pixel_ids = _pixel_ids_of(blocks[block]).index_copy(0, inside, hashes[positions])
            blocks[block] = TensorChunk(blocks[block].tensors | {"pixel_ids": pixel_ids})
        removed = self.removed.union(pixels_of[file] for file in self.removed & pixels_of.keys())
        return replace(self, blocks=tuple(blocks), removed=removed)

    def keeping_classes(self, kept: np.ndarray) -> Self:
        """Return the rows of the classes where `kept` is true, numbered without the others."""
        ledger = self.without(np.flatnonzero(~kept[self.labels]))
        return replace(ledger, labels=(kept.cumsum() - 1)[ledger.labels])

    def streamed(self, images: ImageSet) -> Self:
        """Return the ledger after photos that were learnt but are not listed."""
        origins = self.origins or frozenset({_mark(images.ids)})
        return replace(self, origins=origins, unlisted=self.unlisted | origins)

    def without(self, rows: np.ndarray) -> Self:
        blocks = list(self.blocks)
        for block, _, inside in self._locate(rows):
            tensors = blocks[block].tensors
            kept = torch.ones(len(tensors["ids"]), dtype=torch.bool).index_fill_(0, inside, False)
            blocks[block] = TensorChunk({name: t[kept] for name, t in tensors.items()})
        filled = tuple(block for block in blocks if len(block.tensors["ids"]))
        return replace(self, blocks=filled, labels=np.delete(self.labels, rows))

    def without_photos(self, keys: Sequence[PhotoKey]) -> Self:
        if not len(self):
            return self
        rows = [row for copies in self.rows_of(keys).values() for row in copies]
        return self.without(np.array(rows, np.int64))

    def without_copies(self) -> Self:
        firsts = np.unique(self.ranks, return_index=True)[1]
        return self.without(np.setdiff1d(np.arange(len(self)), firsts))

    def _without_features(self) -> Self:
        tensors = (block.tensors for block in self.blocks)
        blocks = (TensorChunk(t | {"features": torch.empty(len(t["ids"]), 0)}) for t in tensors)
        return replace(self, blocks=tuple(blocks))

    @cached_property
    def _file_ids(self) -> Tensor:
        return torch.cat([_packed([]), *(block.tensors["ids"] for block in self.blocks)])

    @cached_property
    def _pixel_ids(self) -> Tensor:
        return torch.cat([_packed([]), *map(_pixel_ids_of, self.blocks)])

    def _locate(self, rows: np.ndarray) -> Iterable[tuple[int, Tensor, Tensor]]:
        """Yield each block with any of the rows, and their positions in `rows` and in it."""
        starts = np.cumsum([0, *(len(block.tensors["ids"]) for block in self.blocks)])
        owners = np.searchsorted(starts, rows, side="right") - 1
        for block in np.unique(owners).tolist():
            positions = np.flatnonzero(owners == block)
            yield block, torch.tensor(positions), torch.tensor(rows[positions] - starts[block])


def _pixel_ids_of(block: TensorChunk) -> Tensor:
    return block.tensors.get("pixel_ids", block.tensors["ids"])


def _mark(ids: Sequence[bytes]) -> str:
    return tensor_fingerprint({"ids": _packed(sorted(ids))})[:16]


def _packed(ids: Sequence[bytes]) -> Tensor:
    return torch.tensor(np.frombuffer(b"".join(ids), np.uint8).reshape(-1, ID_BYTES))


def _unpacked(ids: Tensor) -> list[bytes]:
    content = ids.numpy().tobytes()
    return [content[start : start + ID_BYTES] for start in range(0, len(content), ID_BYTES)]


def _ranks(ids: Tensor) -> np.ndarray:
    return np.frombuffer(ids.numpy().tobytes(), "<u8")[:: ID_BYTES // 8]
