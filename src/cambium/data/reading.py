"""One entry to every kind of labelled data."""

import os
from pathlib import Path
from typing import Any

from cambium.data import named
from cambium.data.folders import read_folders
from cambium.data.images import ImageSet
from cambium.data.objects import read_dataset, read_pair
from cambium.data.read_options import Purpose, ReadOptions
from cambium.data.splits import Splits
from cambium.data.synbols_files import SUFFIXES, read_synbols
from cambium.data.tables import read_table
from cambium.errors import CambiumError, suggestion


def read(
    data: Any,
    data_dir: Path | None = None,
    options: ReadOptions | None = None,
    *,
    remembered: ReadOptions | None = None,
    purpose: Purpose = "run",
    shown: bool = False,
) -> Splits:
    """A dataset's name, a folder, a table, a Synbols file, a torch dataset or (images, labels)."""
    if isinstance(data, ImageSet):
        return Splits(data)
    if isinstance(data, Splits):
        return data
    if isinstance(data, str | os.PathLike):
        return _read_name_or_path(data, data_dir)
    if isinstance(data, tuple) and len(data) == 2:
        return Splits(read_pair(*data))
    if hasattr(data, "shape"):
        raise CambiumError("An array of images needs its labels too.")
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, dict):
        return Splits(read_dataset(data))
    raise CambiumError(
        f"Cannot read images from a {type(data).__name__}. Give a folder, a table, a dataset's "
        "name, a torch dataset with a length, or (images, labels)."
    )


def _read_name_or_path(data: str | os.PathLike[str], data_dir: Path | None) -> Splits:
    path = Path(data).expanduser()
    dataset = named.find(data) if isinstance(data, str) else None
    if dataset and not path.exists():
        return dataset.load(data_dir)
    if dataset:
        raise CambiumError(
            f"{data!r} is both a named dataset and a path here. Write ./{data} for the path, "
            f"or {named.PREFIX}{data} for the dataset."
        )
    if not os.fspath(data) or not path.exists():
        hint = suggestion(str(data).removeprefix(named.PREFIX), named.DATASETS)
        raise CambiumError(f"{os.fspath(data)!r} is no folder, table or named dataset.{hint}")
    try:
        if path.is_dir():
            return read_folders(path)
        return read_synbols(path) if path.suffix.lower() in SUFFIXES else read_table(path)
    except OSError as error:
        raise CambiumError(f"Cannot read {error.filename}: {error.strerror}.") from error
