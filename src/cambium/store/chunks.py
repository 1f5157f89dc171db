"""The files of a saved model, each named by its SHA-256."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from safetensors import SafetensorError

from cambium.errors import DamagedError
from cambium.store.files import stamp, write_atomically

PATTERN = "chunks/" + "[0-9a-f]" * 64 + ".safetensors"
READERS = 4  # threads


class Chunk:
    """Content that never changes. It knows its file, so saving it again costs nothing."""

    stored: tuple[str, tuple[int, ...]] | None = None
    """The digest, and the stamp of a file that was seen to have it."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(content)

    def to_bytes(self) -> bytes:
        return self._content

    def write(self, folder: Path) -> str:
        """Make sure that the folder holds the chunk, and return its digest."""
        if self.stored and self.stored[1] == stamp(_path(folder, self.stored[0])):
            return self.stored[0]
        content = self.to_bytes()
        digest = hashlib.sha256(content).hexdigest()
        path = _path(folder, digest)
        if not path.is_file() or path.read_bytes() != content:
            write_atomically(path, content)
        self.stored = digest, stamp(path)
        return digest


AnyChunk = TypeVar("AnyChunk", bound=Chunk)


def read_chunks(folder: Path, digests: Sequence[str], kind: type[AnyChunk]) -> list[AnyChunk]:
    """Read chunks as objects of this class. Raises `DamagedError` for a missing or altered one."""
    with ThreadPoolExecutor(READERS) as pool:
        return list(pool.map(partial(_read, folder, kind), digests))


def _read(folder: Path, kind: type[AnyChunk], digest: str) -> AnyChunk:
    path = _path(folder, digest)
    try:
        seen = stamp(path)
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest() == digest:
            chunk = kind.from_bytes(content)
            chunk.stored = digest, seen
            return chunk
    except (FileNotFoundError, SafetensorError):
        pass
    raise DamagedError(path)


def _path(folder: Path, digest: str) -> Path:
    return folder / "chunks" / f"{digest}.safetensors"
