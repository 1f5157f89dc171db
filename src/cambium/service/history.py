"""A model's versions: listing them, returning to one, and erasing what they still hold."""

import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import safetensors

from cambium.engine import cache_files
from cambium.errors import CambiumError, DamagedError
from cambium.model.record import Record
from cambium.store import versions
from cambium.store.chunks import Chunk


@dataclass(frozen=True)
class Entry:
    """All but `version` and `note` are None if its manifest is damaged."""

    version: int
    time: datetime | None
    classes: int | None
    photos: int | None
    note: str


@dataclass(frozen=True)
class Purge:
    versions: int
    cache_bytes: int


def history(folder: str | os.PathLike[str]) -> list[Entry]:
    """The versions that are kept, the oldest first."""
    folder, entries = Path(folder), []
    for number in versions.existing(folder):
        try:
            manifest = versions.read_manifest(folder, number)
        except DamagedError as error:
            if error.path.exists():  # otherwise a writer has just dropped it
                entries.append(Entry(number, None, None, None, f"{error.path} is damaged"))
            continue
        photos = Record.of(manifest, folder).photos
        entries.append(Entry(number, manifest.time, len(photos), sum(photos), manifest.note))
    return entries


def info(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """What the newest version is and holds. It checks every file, and needs no backbone."""
    saved = versions.read(Path(folder), Chunk)
    record = Record.of(saved.manifest, Path(folder))
    blocks = (dict(safetensors.deserialize(c.to_bytes())) for c in saved.groups.get("ledger", []))
    shapes = [block["features"]["shape"] for block in blocks]
    return {
        "version": saved.number,
        "time": saved.manifest.time,
        "method": record.method,
        "settings": record.settings,
        "backbone": record.backbone.architecture.name,
        "self_contained": "backbone" in saved.groups,
        "view": record.view.identity(),
        "precision": record.precision,
        "calibration": record.calibration.basis,
        "calibration_outdated": record.calibration.outdated,
        "read_options": record.read_options.model_dump(exclude_none=True),
        "photos": sum(record.photos),
        "photos_with_features": sum(rows for rows, width in shapes if width),
        "bytes": sum(len(chunk.to_bytes()) for group in saved.groups.values() for chunk in group),
        "renamed": record.retired.renamed,
        "removed": record.retired.removed,
        "classes": dict(zip(record.classes, record.photos, strict=True)),
    }


def rollback(folder: str | os.PathLike[str], version: int | None = None) -> int:
    """Repeats an earlier version as the newest, and returns the earlier one's number.

    By default it undoes the last change, and goes further back past damaged versions.
    """
    folder = Path(folder)
    versions.existing(folder)
    with versions.locked(folder):
        earlier = _previous(folder) if version is None else versions.read(folder, Chunk, version)
        manifest, note = earlier.manifest, f"rolled back to version {earlier.number}"
        versions.commit(folder, manifest.record, earlier.groups, note, repeating=manifest)
    return earlier.number


def purge(folder: str | os.PathLike[str]) -> Purge:
    """Erases all versions but the newest, and every cached feature from the model's backbone."""
    folder = Path(folder)
    versions.existing(folder)
    with versions.locked(folder):
        record = Record.of(versions.read(folder, Chunk).manifest, folder)  # it must be intact
        earlier = len(versions.versions(folder)) - 1
        versions.prune(folder, keep=1)
    return Purge(
        earlier,
        cache_files.clear(cache_files.key_prefix(record.backbone.fingerprint))
        + cache_files.clear("readable-"),
    )


def _previous(folder: Path) -> versions.Version[Chunk]:
    *earlier, newest = versions.versions(folder)
    try:
        parent = versions.read_manifest(folder, newest).parent or 0
    except DamagedError:
        parent = newest
    damaged = None
    for number in reversed([number for number in earlier if number <= parent]):
        try:
            return versions.read(folder, Chunk, number)
        except DamagedError as error:
            damaged = error.path
    if damaged:
        raise CambiumError(
            f"No earlier version is intact: {damaged} is missing or damaged. Restore it from a "
            "copy. If it is part of the ledger, `cambium share` saves the rest of the model."
        )
    raise CambiumError(f"{folder} keeps no version from before this one.")
