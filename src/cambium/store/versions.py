"""A folder of versions: each a JSON manifest over immutable safetensors chunks.

versions/000003.json        committed by one rename
chunks/<sha256>.safetensors shared by the versions that need it
"""

import contextlib
import json
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Generic

from pydantic import AwareDatetime, BaseModel, PositiveInt, StringConstraints

from cambium.errors import CambiumError, DamagedError
from cambium.store import chunks, fingerprints
from cambium.store.chunks import AnyChunk
from cambium.store.documents import read_json
from cambium.store.files import LOCK, PARTIAL, holding_lock, inside, sync_folder, write_atomically

FORMAT = 3
KEPT_VERSIONS = 5
MANIFESTS = "[0-9]" * 6 + "*.json"


class Manifest(BaseModel):
    format: int
    time: AwareDatetime
    note: str
    """What was changed."""
    parent: int | None
    """The version that undoing this one leads to."""
    record: dict[str, Any]
    chunks: dict[str, list[Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]]]
    """For each group of tensors, its chunks by their SHA-256."""
    keep: PositiveInt | None = None
    """The number of versions that the folder keeps; None for all."""

    @property
    def fingerprint(self) -> str:
        return fingerprints.of_json(self.model_dump(mode="json"))


@dataclass(frozen=True)
class Version(Generic[AnyChunk]):
    number: int
    manifest: Manifest
    groups: dict[str, list[AnyChunk]]


def versions(folder: Path) -> list[int]:
    names = (path.stem for path in (folder / "versions").glob(MANIFESTS))
    return sorted(int(name) for name in names if name.isdecimal())


def existing(folder: Path) -> list[int]:
    if found := versions(folder):
        return found
    raise CambiumError(f"There is no Cambium model in {folder}.")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make writers take turns. It nests within a thread, and a killed process releases it."""
    require_writable(folder)
    is_new = not folder.exists()
    with holding_lock(folder.resolve() / LOCK):
        try:
            yield
        finally:
            if is_new and not versions(folder):  # a failed first update leaves nothing behind
                with contextlib.suppress(OSError):
                    for lock in folder.glob(f"{LOCK}*"):
                        lock.unlink()
                    for empty in (*folder.iterdir(), folder):
                        empty.rmdir()


def commit(
    folder: Path,
    record: dict[str, Any],
    groups: Mapping[str, Sequence[AnyChunk]],
    note: str = "",
    keep: int | None = None,
    repeating: Manifest | None = None,
) -> Version[AnyChunk]:
    """Add a version and drop all but the last `keep`, which the folder then remembers.

    A version that repeats an earlier one drops none. It takes that one's format and parent, so
    that undoing goes on backwards.
    """
    with locked(folder):
        newest = max(versions(folder), default=None)
        number = (newest or 0) + 1
        keep = keep or _remembered_keep(folder)
        try:
            manifest = Manifest(
                format=repeating.format if repeating else FORMAT,
                time=datetime.now(UTC),
                note=note,
                parent=repeating.parent if repeating else newest,
                record=record,
                chunks={name: [c.write(folder) for c in group] for name, group in groups.items()},
                keep=keep,
            )
            content = manifest.model_dump(mode="json") | {"checksum": manifest.fingerprint}
            sync_folder(folder / "chunks")
            write_atomically(_manifest_path(folder, number), json.dumps(content, indent=1).encode())
            sync_folder(folder / "versions")
        finally:
            # The outcome is settled. A manifest that cannot be read may need any chunk.
            with contextlib.suppress(CambiumError, OSError):
                prune(folder, keep if number in versions(folder) and not repeating else None)
    return Version(number, manifest, {name: list(group) for name, group in groups.items()})


def read_version(
    folder: Path, kind: type[AnyChunk], version: int | None = None, without: Container[str] = ()
) -> Version[AnyChunk]:
    """Read the newest version unless one is named, `without` some groups, and taking no lock."""
    while True:
        found = existing(folder)
        if version is not None and version not in found:
            raise CambiumError(f"{folder} has the versions {found}, not {version}.")
        number = version or found[-1]
        try:
            manifest = read_manifest(folder, number)
            wanted = {name: of for name, of in manifest.chunks.items() if name not in without}
            groups = {
                name: chunks.read_chunks(folder, digests, kind) for name, digests in wanted.items()
            }
            return Version(number, manifest, groups)
        except DamagedError:
            if number in versions(folder):  # otherwise a writer has just dropped it
                raise


def read_manifest(folder: Path, number: int) -> Manifest:
    path = _manifest_path(folder, number)
    try:
        content = read_json(path)
        if content["format"] > FORMAT:
            raise CambiumError(
                f"{path} has format {content['format']}, and this release of Cambium reads up to "
                f"{FORMAT}. Upgrade Cambium."
            )
        if content.pop("checksum") != fingerprints.of_json(content):
            raise ValueError
        return Manifest.model_validate(content)
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(path) from error


def prune(folder: Path, keep: int | None) -> None:
    """Drop all but the last `keep` versions, and every file that the others do not need."""
    with locked(folder):
        for number in versions(folder)[:-keep] if keep else ():
            _manifest_path(folder, number).unlink()
        for part in ("versions", "chunks"):
            for path in folder.glob(f"{part}/.*{PARTIAL}"):
                path.unlink()
        kept = [read_manifest(folder, number).chunks.values() for number in versions(folder)]
        needed = {digest for groups in kept for group in groups for digest in group}
        for path in folder.glob(chunks.PATTERN):
            if path.stem not in needed:
                path.unlink()


def require_writable(folder: Path) -> None:
    if folder.is_file():
        raise CambiumError(f"{folder} is a file; a model is saved as a folder.")
    if folder.is_dir() and not versions(folder):
        visible = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
        if visible - {"versions", "chunks"}:
            raise CambiumError(f"{folder} holds other files and no model. Choose a new folder.")
    for name in ("versions", "chunks", LOCK):
        inside(folder, name)


def _remembered_keep(folder: Path) -> int | None:
    """Return the number of versions to keep that the newest intact version names.

    Earlier formats did not store it. If such a folder has more versions than the default and its
    rollbacks explain, someone chose to keep an unknown number, and so all are kept.
    """
    saves = 0
    for number in reversed(versions(folder)):
        with contextlib.suppress(DamagedError):
            manifest = read_manifest(folder, number)
            if "keep" in manifest.model_fields_set:
                return manifest.keep
            if saves or manifest.parent == number - 1:
                saves += 1
    return KEPT_VERSIONS if saves <= KEPT_VERSIONS else None


def _manifest_path(folder: Path, number: int) -> Path:
    return folder / "versions" / f"{number:06d}.json"
