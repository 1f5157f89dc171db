"""Where the files of named datasets are looked for, and where downloads go."""

import logging
from collections.abc import Iterable
from pathlib import Path

from cambium.data.layouts.base import Choices
from cambium.data.layouts.class_folders import read_class_folders
from cambium.data.layouts.summary import as_splits
from cambium.data.layouts.tree import Tree
from cambium.data.listing import Folder
from cambium.data.read_options import ReadOptions
from cambium.data.splits import Splits
from cambium.store.files import cache_folder

log = logging.getLogger(__name__)


def download_folder(data_dir: Path | None) -> Path:
    return data_dir or cache_folder() / "datasets"


def first_existing(data_dir: Path | None, relative: Iterable[str]) -> Path | None:
    """Looks in `data_dir` if one is given, and otherwise in `./data` and among the downloads."""
    roots = [data_dir] if data_dir else [Path("data"), download_folder(None)]
    candidates = [root / name for name in relative for root in roots]
    return next((path for path in candidates if path.exists()), None)


def read_local_copy(root: Path) -> Splits:
    """Read a dataset's split and class folders. Deeper folders belong to the class above."""
    choices = Choices(remembered=ReadOptions(class_level=1))
    reading = read_class_folders(Tree(Folder(root)), choices)
    splits = as_splits(reading, str(root), choices, "run")
    if reading.left_out:
        log.warning("Left out of %s: %s.", root, "; ".join(reading.left_out))
    return splits
