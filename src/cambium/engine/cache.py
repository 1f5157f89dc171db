"""Rows of features by image content, in memory and in chunks on disk.

A chunk is an immutable file named by its own checksum, so runs can share a cache without locks,
and a damaged or vanished chunk only means that its images are encoded again.
"""

import contextlib
import glob
import logging
import os
import time
import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cambium.data.sources import ID_BYTES
from cambium.engine import distributed
from cambium.errors import CambiumError
from cambium.store.files import PARTIAL, cache_folder, write_atomically

log = logging.getLogger(__name__)

CHUNK_NAME = "????????????????-????????.safetensors"
CHUNK_ROWS = 4096
CHUNK_SECONDS = 30  # the most work that a killed run loses
MEMORY_BYTES = 3 * 2**29  # per table
DEFAULT_CAP_GB = 20
SMALL_ROWS, MOST_SMALL_CHUNKS = 512, 32  # every run opens every chunk, so small ones are joined


class FeatureTable:
    """One encoder's features under one view. Without a key it lives in memory only."""

    def __init__(self, key: str | None = None) -> None:
        self._folder = features_folder() / key[:32] if key else None
        if self._folder and self._folder.is_symlink():  # a stranger's cache must not lead elsewhere
            self._folder = None
        self._cap = cap_bytes()
        self._where: dict[bytes, tuple[str, int]] = {}  # image id: chunk, row
        self._members: dict[str, list[bytes]] = {}
        self._loaded: OrderedDict[str, Tensor] = OrderedDict()
        self._waiting_ids: list[bytes] = []
        self._waiting: list[Tensor] = []
        self._flushed = time.monotonic()
        self._writable = distributed.leads()
        for path in sorted(_plain_files(self._folder, CHUNK_NAME)) if self._folder else ():
            with (
                contextlib.suppress(OSError, TypeError, safetensors.SafetensorError),
                safetensors.safe_open(path, "np") as chunk,
            ):
                ids, features = chunk.get_tensor("ids").tobytes(), chunk.get_slice("features")
                rows = [len(ids) / ID_BYTES]
                if features.get_dtype() == "F32" and features.get_shape()[:1] == rows:
                    self._index(path.stem, ids)

    def find(self, ids: Sequence[bytes]) -> list[tuple[list[int], Tensor]]:
        """Pairs of positions in `ids` and their features. Unknown images are left out."""
        wanted: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for position, image_id in enumerate(ids):
            if place := self._where.get(image_id):
                positions, rows = wanted[place[0]]
                positions.append(position)
                rows.append(place[1])
        return [
            (positions, chunk[torch.from_numpy(np.array(rows))])
            for name, (positions, rows) in wanted.items()
            if (chunk := self._chunk(name)) is not None
        ]

    def add(self, ids: Sequence[bytes], features: Tensor) -> None:
        """The rows can be found after the next `flush`."""
        self._waiting_ids += ids
        self._waiting.append(features)
        overdue = time.monotonic() - self._flushed > CHUNK_SECONDS
        if len(self._waiting_ids) >= CHUNK_ROWS or overdue:
            self.flush()

    def flush(self) -> None:
        self._flushed = time.monotonic()
        if not self._waiting:
            return
        joined = self._take_small_chunks()
        ids, features = b"".join(self._waiting_ids), torch.cat(self._waiting)
        self._waiting_ids, self._waiting = [], []
        packed = torch.frombuffer(bytearray(ids), dtype=torch.uint8)
        tensors = {"ids": packed, "features": features}
        content = safetensors.torch.save(tensors) if self._folder else b""
        name = f"{os.urandom(8).hex()}-{_checksum(content)}"
        self._index(name, ids)
        self._keep(name, features)
        if self._folder and self._writable:
            try:
                write_atomically(self._folder / f"{name}.safetensors", content)
                for small in joined:
                    (self._folder / f"{small}.safetensors").unlink(missing_ok=True)
                prune(self._cap)
            except OSError as error:
                self._writable = False
                log.warning("Features are not being cached: %s", error)

    def release(self, ids: Sequence[bytes]) -> None:
        """Forgets the large chunks that hold nothing else."""
        places = Counter(place[0] for place in map(self._where.get, set(ids)) if place)
        for name, count in places.items():
            if count == len(self._members[name]) >= SMALL_ROWS:
                self._loaded.pop(name, None)
                self._forget(name)

    def _take_small_chunks(self) -> list[str]:
        """Once there are many, their rows wait to be written again."""
        small = [name for name, ids in self._members.items() if len(ids) < SMALL_ROWS]
        if len(small) < MOST_SMALL_CHUNKS:
            return []
        for name in small:
            ids, features = self._members.get(name), self._chunk(name)
            if ids and features is not None:
                self._waiting_ids += ids
                self._waiting.append(features)
                self._loaded.pop(name, None)
                self._forget(name)
        return small

    def _index(self, name: str, ids: bytes) -> None:
        members = [ids[start : start + ID_BYTES] for start in range(0, len(ids), ID_BYTES)]
        self._members[name] = members
        self._where.update((image_id, (name, row)) for row, image_id in enumerate(members))

    def _chunk(self, name: str) -> Tensor | None:
        if name in self._loaded:
            self._loaded.move_to_end(name)
            return self._loaded[name]
        if self._folder:
            path = self._folder / f"{name}.safetensors"
            with contextlib.suppress(OSError):
                content = path.read_bytes()
                if name.endswith(_checksum(content)):
                    with contextlib.suppress(OSError):
                        os.utime(path)  # `prune` removes the least recently used
                    return self._keep(name, safetensors.torch.load(content)["features"])
                path.unlink()
        self._forget(name)
        return None

    def _keep(self, name: str, features: Tensor) -> Tensor:
        self._loaded[name] = features
        excess = sum(chunk.nbytes for chunk in self._loaded.values()) - MEMORY_BYTES
        while excess > 0:
            oldest, chunk = self._loaded.popitem(last=False)
            excess -= chunk.nbytes
            if not self._folder:
                self._forget(oldest)
        return features

    def _forget(self, name: str) -> None:
        for image_id in self._members.pop(name, ()):
            if self._where.get(image_id, ("",))[0] == name:
                del self._where[image_id]


def features_folder() -> Path:
    return cache_folder() / "features"


def cap_bytes() -> int:
    text = os.environ.get("CAMBIUM_CACHE_GB") or DEFAULT_CAP_GB
    try:
        return int(float(text) * 1e9)
    except (ValueError, OverflowError):
        raise CambiumError(f"CAMBIUM_CACHE_GB must be a number, not {text!r}.") from None


def chunk_files() -> list[tuple[Path, int]]:
    """Every chunk and its size in bytes, the most recently used first."""
    found = []
    for path in _plain_files(features_folder(), f"*/{CHUNK_NAME}"):
        with contextlib.suppress(FileNotFoundError):  # another run has just pruned it
            found.append((path, path.stat()))
    found.sort(key=lambda entry: -entry[1].st_mtime_ns)
    return [(path, status.st_size) for path, status in found]


def prune(cap: int) -> None:
    for path, size in chunk_files():
        cap -= size
        if cap < 0:
            path.unlink(missing_ok=True)


def clear(prefix: str = "") -> int:
    """Removes the tables whose keys begin so, half-written chunks too. Returns the bytes freed."""
    freed = 0
    for pattern in (CHUNK_NAME, f".*{PARTIAL}"):
        for path in _plain_files(features_folder(), f"{glob.escape(prefix)}*/{pattern}"):
            with contextlib.suppress(FileNotFoundError):
                freed += path.stat().st_size
                path.unlink()
    return freed


def _plain_files(folder: Path, pattern: str) -> list[Path]:
    """Links are passed over, and so is a folder that cannot be read."""
    with contextlib.suppress(OSError):
        found = (path for path in folder.glob(pattern) if path.is_file())
        return [path for path in found if not (path.is_symlink() or path.parent.is_symlink())]
    return []


def _checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"
