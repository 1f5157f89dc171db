"""Folders whose layout is known beforehand, as those of named datasets and domains are."""

import logging
from collections.abc import Iterator
from pathlib import Path

from cambium.data.layouts import tree
from cambium.data.layouts.base import Choices
from cambium.data.layouts.class_folders import read_class_folders
from cambium.data.layouts.summary import as_splits
from cambium.data.listing import Folder
from cambium.data.read_options import ReadOptions
from cambium.data.splits import Split, Splits
from cambium.errors import CambiumError

log = logging.getLogger(__name__)


def read_folders(root: Path) -> Splits:
    """Read class folders, with or without splits. Deeper folders belong to the class above."""
    choices = Choices(remembered=ReadOptions(class_level=1))
    reading = read_class_folders(tree.Tree(Folder(root)), choices)
    splits = as_splits(reading, str(root), choices, "run")
    if reading.left_out:
        log.warning("Left out of %s: %s.", root, "; ".join(reading.left_out))
    return splits


def image_files(folder: str | Path) -> Iterator[str]:
    """Return every image below a folder, in name order."""
    return iter(Folder(folder).all_image_paths())


def subfolders(root: Path) -> list[Path]:
    """Return the subfolders that hold images, in name order."""
    return [Path(folder.path) for folder in Folder(root).image_folders]


def split_folders(root: Path) -> dict[Split, Path]:
    """Return the folder of each split, or nothing if `root` holds classes."""
    splits = {
        split: Path(tree.unwrapped(folder).path)
        for folder, split in tree.split_folders(Folder(root)).items()
        if folder.image_folders
    }
    if splits and "train" not in splits:
        raise CambiumError(f"{root} has a folder of test or validation images, but no train/.")
    return splits


def unwrapped(root: Path) -> Path:
    """Pass through the level that unpacking an archive often adds."""
    return Path(tree.unwrapped(Folder(root)).path)
