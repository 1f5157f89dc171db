"""The feature cache on disk: its place, its size and its clearing."""

import contextlib
import glob
import os
from pathlib import Path

from cambium.errors import CambiumError
from cambium.store.files import PARTIAL, cache_folder, inside

CHUNK_NAME = "????????????????-????????.safetensors"
DEFAULT_CAP_GB = 20


def features_folder() -> Path:
    return cache_folder() / "features"


def key_prefix(fingerprint: str) -> str:
    """Return what begins the key of every table of features from the weights so fingerprinted."""
    return fingerprint[:12]


def is_own(path: Path) -> bool:
    """Return whether a path is in the cache. A link in a stranger's cache might lead out."""
    with contextlib.suppress(CambiumError):
        return bool(inside(cache_folder(), path.relative_to(cache_folder())))
    return False


def cap_bytes() -> int:
    """Return the size that the cache may grow to."""
    text = os.environ.get("CAMBIUM_CACHE_GB") or DEFAULT_CAP_GB
    try:
        return int(float(text) * 1e9)
    except (ValueError, OverflowError):
        raise CambiumError(f"CAMBIUM_CACHE_GB must be a number, not {text!r}.") from None


def chunk_files() -> list[tuple[Path, int]]:
    """Return every chunk and its size in bytes, the most recently used first."""
    files = []
    for path in plain_files(features_folder(), f"*/{CHUNK_NAME}"):
        with contextlib.suppress(FileNotFoundError):  # another run has just pruned it
            files.append((path, path.stat()))
    files.sort(key=lambda entry: -entry[1].st_mtime_ns)
    return [(path, status.st_size) for path, status in files]


def evict(cap: int) -> None:
    """Remove the least recently used chunks beyond so many bytes."""
    for path, size in chunk_files():
        cap -= size
        if cap < 0:
            path.unlink(missing_ok=True)


def clear(prefix: str = "") -> int:
    """Remove the tables whose keys begin so, half-written chunks too. Return the bytes freed."""
    freed = 0
    for pattern in (CHUNK_NAME, f".*{PARTIAL}"):
        for path in plain_files(features_folder(), f"{glob.escape(prefix)}*/{pattern}"):
            with contextlib.suppress(FileNotFoundError):
                freed += path.stat().st_size
                path.unlink()
    return freed


def plain_files(folder: Path, pattern: str) -> list[Path]:
    """Return the files that match, without links. A folder that cannot be read has none."""
    with contextlib.suppress(OSError):
        files = [path for path in folder.glob(pattern) if path.is_file() and not path.is_symlink()]
        parents = set(filter(is_own, {path.parent for path in files}))
        return [path for path in files if path.parent in parents]
    return []
