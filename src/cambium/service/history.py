"""A model's versions: listing them, returning to one, and erasing what they still hold."""

import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import safetensors

from cambium.encoders import cache_files
from cambium.errors import CambiumError, DamagedError
from cambium.model.record import Record
from cambium.store import versions
from cambium.store.chunks import Chunk


@dataclass(frozen=True)
class HistoryEntry:
    """One version. All but `version` and `note` are None if its manifest is damaged."""

    version: int
    time: datetime | None
    classes: int | None
    photos: int | None
    note: str


@dataclass(frozen=True)
class Purge:
    """What `purge` has erased."""

    versions: int
    cache_bytes: int


def history(folder: str | os.PathLike[str]) -> list[HistoryEntry]:
    """List the versions that a model keeps.

    Args:
        folder: The model's folder.

    Returns:
        Each version's number, time, size and note, the oldest first.

    Example:
        ```python
        for entry in cambium.history("shop"):
            print(entry.version, entry.note)
        ```
    """
    folder = Path(folder)
    entries = []
    for number in versions.existing(folder):
        try:
            manifest = versions.read_manifest(folder, number)
        except DamagedError as error:
            if error.path.exists():  # otherwise a writer has just dropped it
                entries.append(HistoryEntry(number, None, None, None, f"{error.path} is damaged"))
            continue
        photos = Record.of(manifest, folder).photos
        entries.append(HistoryEntry(number, manifest.time, len(photos), sum(photos), manifest.note))
    return entries


def info(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Describe a model's newest version, and check all its files. It loads no backbone.

    Args:
        folder: The model's folder.

    Returns:
        Its method, settings, backbone, view, calibration and size, and each class's photos.

    Example:
        ```python
        print(cambium.info("shop")["classes"])
        ```
    """
    saved = versions.read_version(Path(folder), Chunk)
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
    """Repeat an earlier version as the newest. The present one stays in the history.

    Args:
        folder: The model's folder.
        version: The version to return to; by default the last intact one before the last change.

    Returns:
        That version's number.

    Example:
        ```python
        cambium.rollback("shop")
        ```
    """
    folder = Path(folder)
    versions.existing(folder)
    with versions.locked(folder):
        earlier = (
            _previous(folder) if version is None else versions.read_version(folder, Chunk, version)
        )
        manifest = earlier.manifest
        note = f"rolled back to version {earlier.number}"
        versions.commit(folder, manifest.record, earlier.groups, note, repeating=manifest)
    return earlier.number


def purge(folder: str | os.PathLike[str]) -> Purge:
    """Erase all versions but the newest, and every cached feature from the model's backbone.

    Args:
        folder: The model's folder.

    Returns:
        The number of versions and the bytes of the cache that are gone.

    Example:
        ```python
        cambium.purge("shop")  # Now nothing is left of a removed photo's features.
        ```
    """
    folder = Path(folder)
    versions.existing(folder)
    with versions.locked(folder):
        record = Record.of(
            versions.read_version(folder, Chunk).manifest, folder
        )  # it must be intact
        earlier = len(versions.versions(folder)) - 1
        versions.prune(folder, keep=1)
    return Purge(
        earlier,
        cache_files.clear(cache_files.key_prefix(record.backbone.fingerprint))
        + cache_files.clear("readable-"),
    )


def _previous(folder: Path) -> versions.Version[Chunk]:
    """Return the newest intact version from before the last change."""
    *earlier, newest = versions.versions(folder)
    try:
        parent = versions.read_manifest(folder, newest).parent or 0
    except DamagedError:
        parent = newest
    damaged = None
    for number in reversed([number for number in earlier if number <= parent]):
        try:
            return versions.read_version(folder, Chunk, number)
        except DamagedError as error:
            damaged = error.path
    if damaged:
        raise CambiumError(
            f"No earlier version is intact: {damaged} is missing or damaged. Restore it from a "
            "copy. If it is part of the ledger, `cambium share` saves the rest of the model."
        )
    raise CambiumError(f"{folder} keeps no version from before this one.")
