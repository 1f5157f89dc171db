"""Class folders, with or without `train/` and `test/`."""

import logging
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from cambium.data.decoding import is_image_name
from cambium.data.images import ImageSet
from cambium.data.sources import Source
from cambium.data.splits import SPLIT_NAMES, Splits, for_testing
from cambium.errors import CambiumError, some

log = logging.getLogger(__name__)

SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
# What systems, cameras and labelling tools put beside photos, and nobody takes for one.
COMPANIONS = (".db", ".ini", ".aae", ".xmp", ".txt", ".json", ".xml", ".csv", ".md", "\r")


def read_folders(root: Path) -> Splits:
    root = unwrapped(root)
    splits = split_folders(root)
    if not splits:
        return Splits(_read_classes(root))
    test = for_testing(splits)
    return Splits(_read_classes(splits["train"]), _read_classes(test) if test else None)


def image_files(folder: str | Path) -> Iterator[str]:
    """Every image below a folder, in name order."""
    return (entry.path for entry in _files(folder) if is_image_name(entry.name))


def subfolders(root: Path) -> list[Path]:
    """Those that hold images, in name order."""
    found = filter(_is_folder, _visible(root))
    return [Path(entry.path) for entry in found if any(image_files(entry.path))]


def split_folders(root: Path) -> dict[str, Path]:
    """Empty if `root` holds classes. A class may itself be called `train`, as in CIFAR-100."""
    splits: dict[str, Path] = {}
    others = []
    for folder in filter(_is_folder, _visible(root)):
        if split := _split_of(folder):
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


def unwrapped(root: Path) -> Path:
    """Unpacking an archive often adds a level, which would pass for the only class."""
    entries = (e for e in _visible(root) if _is_folder(e) or is_image_name(e.name))
    match list(islice(entries, 2)):
        case [only] if _is_folder(only) and not only.is_symlink():
            below = _visible(only.path)
            splits = {_split_of(entry) for entry in below if _is_folder(entry)}
            named_alike = only.name == root.resolve().name and not _split_of(only)
            if "train" in splits or (named_alike and not any(is_image_name(e.name) for e in below)):
                log.warning("Reading %s, the only folder in %s.", only.path, root)
                return Path(only.path)
    return root


def _split_of(folder: os.DirEntry[str]) -> str | None:
    split = SPLIT_NAMES.get(folder.name.strip().lower())
    return split if split and any(map(_is_folder, _visible(folder.path))) else None


def _read_classes(folder: Path) -> ImageSet:
    sources: list[Source] = []
    labels, empty, loose, others, nested = [], [], [], [], []
    for entry in _visible(folder):
        if not _is_folder(entry):
            loose += [entry.name] * is_image_name(entry.name)
            continue
        files = []
        for file in _files(entry.path):
            if is_image_name(file.name):
                files.append(file.path)
            elif not file.name.lower().endswith(COMPANIONS):
                others.append(os.path.relpath(file.path, folder))
        sources += map(Source.file, files)
        labels += [entry.name] * len(files)
        empty += [entry.name] * (not files)
        nested += [entry.name] * (len({file.rpartition(os.sep)[0] for file in files}) > 1)
    if not sources:
        hint = f" These are not images by their names: {some(others)}." * bool(others)
        raise CambiumError(f"{folder} has no class folders with images: <class>/<image>.{hint}")
    for found, remark in (
        (empty, "Without images, so not a class"),
        (loose, "Outside any class folder, so not used"),
        (others, "Not images by their names, so not used"),
        (nested, "One class each, with all the folders in them"),
    ):
        if found:
            log.warning("%s: %s in %s.", remark, some(found), folder)
    return ImageSet.from_names(sources, labels)


def _files(folder: str | Path, seen: set[str] | None = None) -> Iterator[os.DirEntry[str]]:
    """Links are followed, but to no folder twice, nor up to where other classes and splits are."""
    if seen is None:
        above = [each.resolve() for each in Path(os.path.abspath(folder)).parents[:1]]
        seen = {str(each) for parent in above for each in (parent, *parent.parents)}
    if (real := os.path.realpath(folder)) not in seen:
        seen.add(real)
        for entry in _visible(folder):
            if _is_folder(entry):
                yield from _files(entry.path, seen)
            elif entry.is_symlink() or entry.is_file():  # reading a pipe would never end
                yield entry


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if e.name[0] != "." and e.name not in SYSTEM_FOLDERS]
    return sorted(kept, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir raises on a link that points at itself.
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
