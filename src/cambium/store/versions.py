"""A folder of versions: each a JSON manifest over immutable safetensors chunks.

versions/000003.json        committed by one rename
chunks/<sha256>.safetensors shared by the versions that need it
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
from filelock import FileLock
from pydantic import BaseModel, StringConstraints, ValidationError
from torch import Tensor

from cambium.errors import CambiumError
from cambium.store.files import PARTIAL, write_atomically

FORMAT = 1
KEPT_VERSIONS = 5
CHUNK_BYTES = 16 * 2**20
LOCK = ".lock"
MANIFESTS = "[0-9]" * 6 + "*.json"
CHUNKS = "[0-9a-f]" * 64 + ".safetensors"

Groups = dict[str, dict[str, Tensor]]


class _Manifest(BaseModel):
    format: int
    record: dict[str, Any]
    chunks: dict[str, list[Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]]]
    """For each group of tensors, its chunks by their SHA-256."""


def versions(folder: Path) -> list[int]:
    names = (path.stem for path in (folder / "versions").glob(MANIFESTS))
    return sorted(int(name) for name in names if name.isdecimal())


def commit(
    folder: Path,
    record: dict[str, Any],
    groups: Mapping[str, Mapping[str, Tensor]],
    keep: int = KEPT_VERSIONS,
) -> int:
    """Adds a version and drops all but the last `keep`. Returns its number."""
    require_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        existing = versions(folder)
        chunks = {
            group: [_write_chunk(folder, chunk) for chunk in _chunked(tensors)]
            for group, tensors in groups.items()
        }
        manifest = _Manifest(format=FORMAT, record=record, chunks=chunks)
        number = max(existing, default=0) + 1
        content = json.dumps(manifest.model_dump(), indent=1).encode()
        write_atomically(_manifest_path(folder, number), content)
        with contextlib.suppress(CambiumError):  # a manifest we cannot read may need any chunk
            _prune(folder, [*existing, number], keep)
    return number


def read(folder: Path, version: int | None = None) -> tuple[dict[str, Any], Groups]:
    """The newest version unless one is named. Readers take no lock: old versions stay a while."""
    existing = versions(folder)
    if not existing:
        raise CambiumError(f"There is no Cambium model in {folder}.")
    if version is not None and version not in existing:
        raise CambiumError(f"{folder} has the versions {existing}, not {version}.")
    manifest = _read_manifest(_manifest_path(folder, version or existing[-1]))
    return manifest.record, {
        group: {name: t for digest in digests for name, t in _read_chunk(folder, digest).items()}
        for group, digests in manifest.chunks.items()
    }


def require_writable(folder: Path) -> None:
    if folder.is_file():
        raise CambiumError(f"{folder} is a file; a model is saved as a folder.")
    if folder.is_dir() and not versions(folder):
        visible = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
        if visible - {"versions", "chunks"}:
            raise CambiumError(f"{folder} holds other files and no model. Choose a new folder.")
    if links := [name for name in ("versions", "chunks", LOCK) if (folder / name).is_symlink()]:
        raise CambiumError(f"{folder / links[0]} is a link; a model keeps to its own folder.")


def _chunked(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    chunk, size = {}, 0
    for name, tensor in tensors.items():
        chunk[name] = tensor.detach().to("cpu", copy=True).contiguous()
        size += tensor.nbytes
        if size >= CHUNK_BYTES:
            yield chunk
            chunk, size = {}, 0
    if chunk:
        yield chunk


def _write_chunk(folder: Path, tensors: dict[str, Tensor]) -> str:
    content = safetensors.torch.save(tensors)
    digest = hashlib.sha256(content).hexdigest()
    path = _chunk_path(folder, digest)
    if not path.is_file() or path.read_bytes() != content:
        write_atomically(path, content)
    return digest


def _read_chunk(folder: Path, digest: str) -> dict[str, Tensor]:
    path = _chunk_path(folder, digest)
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() == digest:
        with contextlib.suppress(safetensors.SafetensorError):
            return safetensors.torch.load(content)
    raise CambiumError(f"{path} is missing or damaged.")


def _read_manifest(path: Path) -> _Manifest:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise CambiumError(
                f"{path} has format {content['format']}, and this release of Cambium reads up to "
                f"{FORMAT}. Upgrade Cambium."
            )
        return _Manifest.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
        raise CambiumError(f"{path} is damaged ({type(error).__name__}).") from error


def _prune(folder: Path, numbers: list[int], keep: int) -> None:
    for number in numbers[:-keep]:
        _manifest_path(folder, number).unlink()
    kept = [_read_manifest(_manifest_path(folder, number)) for number in numbers[-keep:]]
    needed = {digest for manifest in kept for group in manifest.chunks.values() for digest in group}
    for path in [*folder.glob(f"chunks/{CHUNKS}"), *folder.glob(f"chunks/.*{PARTIAL}")]:
        if path.stem not in needed:
            path.unlink()


def _manifest_path(folder: Path, number: int) -> Path:
    return folder / "versions" / f"{number:06d}.json"


def _chunk_path(folder: Path, digest: str) -> Path:
    return folder / "chunks" / f"{digest}.safetensors"
