"""Class folders, with or without `train/` and `test/`."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from cambium.data.decoding import is_image_name
from cambium.data.images import ImageSet
from cambium.data.sources import Source
from cambium.data.splits import SPLIT_NAMES, Splits
from cambium.errors import CambiumError, some

log = logging.getLogger(__name__)

SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def read_folders(root: Path) -> Splits:
    splits = split_folders(root)
    if not splits:
        return Splits(_read_classes(root))
    test = splits.get("test") or splits.get("val")
    return Splits(_read_classes(splits["train"]), _read_classes(test) if test else None)


def image_files(folder: str | Path, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every image below a folder, in name order. Links are followed, but not round a loop."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in _visible(folder):
        if _is_folder(entry):
            yield from image_files(entry.path, above | {real})
        elif is_image_name(entry.name):
            yield entry.path


def subfolders(root: Path) -> list[Path]:
    """Those that hold images, in name order."""
    found = filter(_is_folder, _visible(root))
    return [Path(entry.path) for entry in found if any(image_files(entry.path))]


def split_folders(root: Path) -> dict[str, Path]:
    """Empty if `root` holds classes. A class may itself be called `train`, as in CIFAR-100."""
    splits: dict[str, Path] = {}
    others = []
    for folder in filter(_is_folder, _visible(root)):
        split = SPLIT_NAMES.get(folder.name.strip().lower())
        if split and any(map(_is_folder, _visible(folder.path))):
            if split in splits:
                raise CambiumError(f"Both {splits[split]} and {folder.path} hold a {split} split.")
            splits[split] = Path(folder.path)
        elif any(image_files(folder.path)):
            others.append(folder.name)
    if not splits:
        return {}
    if "train" not in splits:
        raise CambiumError(f"{root} has {some([f.name for f in splits.values()])} but no train/.")
    if others and len(splits) == 1:
        raise CambiumError(
            f"{root} holds class folders in {splits['train'].name}/ and also images in "
            f"{some(others)}. Give {splits['train']} itself, or arrange all images as "
            "train/<class>/ and test/<class>/."
        )
    if others:
        log.warning("Not part of a split, so not used: %s in %s.", some(others), root)
    return splits


def _read_classes(folder: Path) -> ImageSet:
    sources: list[Source] = []
    labels, empty, loose = [], [], []
    above = frozenset({os.path.realpath(folder)})
    for entry in _visible(folder):
        if _is_folder(entry):
            files = list(image_files(entry.path, above))
            sources += map(Source.file, files)
            labels += [entry.name] * len(files)
            if not files:
                empty.append(entry.name)
        elif is_image_name(entry.name):
            loose.append(entry.name)
    if not sources:
        raise CambiumError(f"{folder} has no class folders with images: <class>/<image>.")
    if empty:
        log.warning("Without images, so not a class: %s in %s.", some(empty), folder)
    if loose:
        log.warning("Outside any class folder, so not used: %s in %s.", some(loose), folder)
    return ImageSet.from_names(sources, labels)


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if e.name[0] != "." and e.name not in SYSTEM_FOLDERS]
    return sorted(kept, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir raises on a link that points at itself.
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
