"""The cache: rows of features by their input's content, in memory and in chunks on disk.

A chunk is an immutable file named by its own checksum, so runs can share a cache without locks,
and a damaged or vanished chunk only means that its images are encoded again.
"""

import contextlib
import logging
import os
import threading
import time
import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import filterfalse
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cambium.data.sources import ID_BYTES
from cambium.encoders.cache_files import (
    CHUNK_NAME,
    cap_bytes,
    evict,
    features_folder,
    is_own,
    plain_files,
)
from cambium.engine import distributed
from cambium.store.files import write_atomically

log = logging.getLogger(__name__)

CHUNK_ROWS = 4096
CHUNK_SECONDS = 30  # the most work that a killed run loses
MEMORY_BYTES = 3 * 2**29  # per table
SMALL_ROWS, MOST_SMALL_CHUNKS = 512, 32  # every run opens every chunk, so small ones are joined

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _locked(
    method: Callable[Concatenate["FeatureTable", Arguments], Result],
) -> Callable[Concatenate["FeatureTable", Arguments], Result]:
    @wraps(method)
    def call(table: "FeatureTable", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with table._lock:
            return method(table, *args, **kwargs)

    return call


class FeatureTable:
    """One encoder's features under one view. Without a key it lives in memory only."""

    def __init__(self, key: str | None = None, width: int | None = None) -> None:
        self._folder = features_folder() / key[:32] if key else None
        if self._folder and not is_own(self._folder):
            log.warning("Not caching: %s is a link. Set CAMBIUM_CACHE instead.", self._folder)
            self._folder = None
        self._cap = cap_bytes()
        self._lock = threading.RLock()  # a server predicts from several threads
        self._where: dict[bytes, tuple[str, int]] = {}  # image id: chunk, row
        self._members: dict[str, list[bytes]] = {}
        self._loaded: OrderedDict[str, Tensor] = OrderedDict()
        self._waiting_ids: list[bytes] = []
        self._waiting: list[Tensor] = []
        self._flushed = time.monotonic()
        self._writable = distributed.is_main_process()
        for path in sorted(plain_files(self._folder, CHUNK_NAME)) if self._folder else ():
            with (
                contextlib.suppress(OSError, TypeError, safetensors.SafetensorError),
                safetensors.safe_open(path, "np") as chunk,
            ):
                ids, features = chunk.get_tensor("ids").tobytes(), chunk.get_slice("features")
                shape = [len(ids) / ID_BYTES, *([width] if width else features.get_shape()[1:])]
                if features.get_dtype() == "F32" and features.get_shape() == shape:
                    self._index(path.stem, ids)

    def __contains__(self, image_id: bytes | None) -> bool:
        """Unlike `find`, this does not check the image's chunk."""
        return image_id in self._where

    @_locked
    def find(self, ids: Sequence[bytes]) -> list[tuple[list[int], Tensor]]:
        """Return pairs of positions in `ids` and their features. Unknown images are left out."""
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

    @_locked
    def add(self, ids: Sequence[bytes], features: Tensor) -> None:
        """Queue rows, which can be found after the next `flush`."""
        self._waiting_ids += ids
        self._waiting.append(features)
        overdue = time.monotonic() - self._flushed > CHUNK_SECONDS
        if len(self._waiting_ids) >= CHUNK_ROWS or overdue:
            self.flush()

    @_locked
    def flush(self) -> None:
        """Make one chunk of the queued rows, and write it to disk."""
        self._flushed = time.monotonic()
        if not self._waiting:
            return
        joined = self._take_small_chunks()
        ids = b"".join(self._waiting_ids)
        features = torch.cat(self._waiting)
        self._waiting_ids, self._waiting = [], []
        packed = torch.frombuffer(bytearray(ids), dtype=torch.uint8)
        tensors = {"ids": packed, "features": features}
        content = safetensors.torch.save(tensors) if self._folder else b""
        name = f"{os.urandom(8).hex()}-{_checksum(content)}"
        self._index(name, ids)
        self._keep(name, features)
        if self._folder and self._writable:
            try:
                write_atomically(self._path(name), content)
                if not all(map(self._is_on_disk, joined)):  # a purge came while they were joined
                    self._path(name).unlink(missing_ok=True)
                for small in joined:
                    self._path(small).unlink(missing_ok=True)
                evict(self._cap)
            except OSError as error:
                self._writable = False
                log.warning("Features are not being cached: %s", error)

    @_locked
    def release(self, ids: Sequence[bytes]) -> None:
        """Free the large chunks that hold nothing else."""
        places = Counter(place[0] for place in map(self._where.get, set(ids)) if place)
        for name, count in places.items():
            if count == len(self._members[name]) >= SMALL_ROWS:
                self._loaded.pop(name, None)
                if not (self._folder and self._writable):
                    self._forget(name)

    def _take_small_chunks(self) -> list[str]:
        """Queue the rows of the small chunks to be written as one, once there are many.

        A chunk whose file is gone may have been purged, so its rows are never written again.
        """
        small = [name for name, ids in self._members.items() if len(ids) < SMALL_ROWS]
        if len(small) >= MOST_SMALL_CHUNKS and self._folder and self._writable:
            for name in list(filterfalse(self._is_on_disk, small)):
                small.remove(name)
                self._loaded.pop(name, None)
                self._forget(name)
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

    def _path(self, name: str) -> Path:
        assert self._folder is not None
        return self._folder / f"{name}.safetensors"

    def _is_on_disk(self, name: str) -> bool:
        return self._path(name).exists()

    def _index(self, name: str, ids: bytes) -> None:
        members = [ids[start : start + ID_BYTES] for start in range(0, len(ids), ID_BYTES)]
        self._members[name] = members
        self._where.update((image_id, (name, row)) for row, image_id in enumerate(members))

    def _chunk(self, name: str) -> Tensor | None:
        if name in self._loaded:
            self._loaded.move_to_end(name)
            return self._loaded[name]
        if self._folder:
            path = self._path(name)
            with contextlib.suppress(OSError):
                content = path.read_bytes()
                if name.endswith(_checksum(content)):
                    with contextlib.suppress(OSError):
                        os.utime(path)  # `evict` removes the least recently used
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


def _checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"
