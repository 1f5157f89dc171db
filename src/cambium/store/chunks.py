"""Tensors in files that are named by their SHA-256."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from cambium.errors import DamagedError
from cambium.store.files import stamp, write_atomically

CHUNK_BYTES = 16 * 2**20
PATTERN = "chunks/" + "[0-9a-f]" * 64 + ".safetensors"


@dataclass(eq=False)
class Chunk:
    """Tensors that never change. It knows its file, so saving it again costs nothing."""

    tensors: dict[str, Tensor]
    stored: tuple[str, tuple[int, ...]] | None = None
    """The digest, and the stamp of a file that was seen to have it."""

    def write(self, folder: Path) -> str:
        if self.stored and self.stored[1] == stamp(_path(folder, self.stored[0])):
            return self.stored[0]
        content = safetensors.torch.save(self.tensors)
        digest = hashlib.sha256(content).hexdigest()
        path = _path(folder, digest)
        if not path.is_file() or path.read_bytes() != content:
            write_atomically(path, content)
        self.stored = digest, stamp(path)
        return digest


def split(tensors: Mapping[str, Tensor]) -> list[Chunk]:
    """Chunks of about `CHUNK_BYTES`. They may share memory with the tensors."""
    found: list[Chunk] = []
    size, storages = CHUNK_BYTES, set()
    for name, tensor in tensors.items():
        if size >= CHUNK_BYTES:
            found.append(Chunk({}))
            size = 0
        storage = tensor.untyped_storage().data_ptr()  # safetensors refuses one memory twice
        found[-1].tensors[name] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
        size += tensor.nbytes
    return found


def join(group: Iterable[Chunk]) -> dict[str, Tensor]:
    return {name: tensor for chunk in group for name, tensor in chunk.tensors.items()}


def read(folder: Path, digests: Sequence[str]) -> list[Chunk]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(partial(_read, folder), digests))


def _read(folder: Path, digest: str) -> Chunk:
    path = _path(folder, digest)
    try:
        seen, content = stamp(path), path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest() == digest:
            return Chunk(safetensors.torch.load(content), (digest, seen))
    except (FileNotFoundError, safetensors.SafetensorError):
        pass
    raise DamagedError(path)


def _path(folder: Path, digest: str) -> Path:
    return folder / "chunks" / f"{digest}.safetensors"
