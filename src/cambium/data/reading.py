"""One entry to every kind of labelled data."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cambium.data import named, names, vocabulary
from cambium.data.archives import is_archive, open_archive
from cambium.data.images import ImageSet
from cambium.data.layouts import read_path
from cambium.data.layouts.base import (
    Choices,
    Reading,
    as_splits,
    describe_reading,
    require_options_apply,
)
from cambium.data.layouts.domain_folders import read_domains
from cambium.data.layouts.label_tables import read_sheets, require_sheet
from cambium.data.listing import Folder
from cambium.data.named.synbols import SYNBOLS_SUFFIXES, read_synbols
from cambium.data.objects import read_dataset, read_pair
from cambium.data.read_options import Purpose, ReadOptions
from cambium.data.splits import Split, Splits
from cambium.data.tables.frames import as_table
from cambium.data.tables.locating import Locator
from cambium.errors import CambiumError, printable, some, suggestion
from cambium.progress import console


def read(
    data: Any,
    data_dir: Path | None = None,
    options: ReadOptions | None = None,
    *,
    remembered: ReadOptions | None = None,
    purpose: Purpose = "run",
    shown: bool = False,
    known_classes: Collection[str] = (),
    by_domain: bool = False,
) -> Splits:
    """Read labelled images in any layout, or refuse and name the readings that are possible.

    Args:
        data: A dataset's name, a folder, an archive, a file of labels, a data frame, a Hugging Face
            or torch dataset, or (images, labels).
        data_dir: Where named datasets are looked for.
        options: What the user chose. An option that does not fit the data is an error.
        remembered: Earlier choices, each of which counts only where it fits.
        purpose: Which splits the caller uses. Only "test" accepts data without a training split.
        shown: Whether to print one line that says what was found.
        known_classes: The classes of the model that the data is for. They show whether a
            remembered level fits, and that a lone folder called `train` is a class.
        by_domain: Whether `data` has a folder for each domain. Classes are then `domain/class`.
    """
    if isinstance(data, ImageSet | Splits) and not by_domain:
        return data if isinstance(data, Splits) else Splits(data)
    choices = Choices(
        options or ReadOptions(), remembered or ReadOptions(), frozenset(known_classes)
    )
    is_path = isinstance(data, str | os.PathLike)
    name = os.fspath(data) if is_path else "the data"
    try:
        if by_domain:
            reading, splits = read_domains(_domains_folder(data), choices), None
        elif is_path:
            reading, splits = _read_name_or_path(data, data_dir, choices)
        else:
            reading, splits = _read_object(data, choices)
    except OSError as error:
        raise CambiumError(f"Cannot read {error.filename or name}: {error.strerror}.") from error
    if splits is None:
        splits = as_splits(reading, name, choices, purpose)
    else:
        require_options_apply(reading, name, choices)
        if splits.test is not None and purpose == "learn":
            reading.leave_out(len(splits.test), "photo", "for testing")
    if not choices.literal_labels:
        names.require_one_spelling(
            splits.train.classes, known_classes if purpose == "learn" else ()
        )
    if shown:
        line = printable(describe_reading(reading, name, splits, purpose)).replace("\n", "\\n")
        console.print(line, soft_wrap=True)
    return splits


def _domains_folder(data: Any) -> Folder:
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if path.is_dir():
            return Folder(path)
        if path.is_file() and is_archive(path.name):
            return open_archive(os.fspath(path))
    raise CambiumError(
        "The domain scenario takes a folder with one folder for each domain. "
        "For other data, give --domains permuted, rotated or split."
    )


def _read_name_or_path(
    data: str | os.PathLike[str], data_dir: Path | None, choices: Choices
) -> tuple[Reading, Splits | None]:
    """Return the reading, and its splits if they leave nothing to choose."""
    path = Path(data).expanduser()
    dataset = named.find_dataset(data) if isinstance(data, str) else None
    if dataset and not path.exists():
        return Reading("a named dataset"), dataset.load(data_dir)
    if dataset:
        raise CambiumError(
            f"{data!r} is both a named dataset and a path here. Write ./{data} for the path, "
            f"or {named.NAMED_PREFIX}{data} for the dataset."
        )
    if not os.fspath(data) or not path.exists():
        hint = suggestion(str(data).removeprefix(named.NAMED_PREFIX), named.DATASETS)
        raise CambiumError(f"{os.fspath(data)!r} is no folder, table or named dataset.{hint}")
    if path.suffix.lower() in SYNBOLS_SUFFIXES and not path.is_dir():
        return Reading("a Synbols file"), read_synbols(path)
    return read_path(path, choices), None


def _read_object(data: Any, choices: Choices) -> tuple[Reading, Splits | None]:
    """Return the reading, and its splits if they leave nothing to choose."""
    if isinstance(data, tuple) and len(data) == 2:
        return Reading("images with labels"), Splits(read_pair(*data))
    if reading := _read_frames(data, choices):
        return reading, None
    if hasattr(data, "shape"):
        raise CambiumError("An array of images needs its labels too.")
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, dict):
        return Reading("a torch dataset"), Splits(read_dataset(data))
    raise CambiumError(
        f"Cannot read images from a {type(data).__name__}. Give a folder, an archive, a table, a "
        "data frame, a dataset's name, a Hugging Face or torch dataset, or (images, labels)."
    )


def _read_frames(data: Any, choices: Choices) -> Reading | None:
    """Read a data frame or Hugging Face dataset, or a mapping of splits to them."""
    parts = data if isinstance(data, Mapping) else {None: data}
    tables = {key: as_table(part, key and f"the split {key!r}") for key, part in parts.items()}
    if not tables or None in tables.values():
        return None
    splits: dict[Any, Split | None] = {key: vocabulary.mentioned_split(str(key)) for key in tables}
    others = [str(key) for key in tables if splits[key] is None and len(tables) > 1]
    if others and "train" not in splits.values():
        raise CambiumError(
            f"None of the splits {some(list(map(repr, tables)))} is called 'train'. "
            f"Give one of them, as data[{others[0]!r}]."
        )
    locator = Locator(None, lambda folder: None)
    sheets = [
        require_sheet(table, Folder(""), locator, choices, splits[key])
        for key, table in tables.items()
        if table is not None and str(key) not in others and (len(table) or len(tables) == 1)
    ]
    reading = read_sheets(sheets, choices, f"a {type(data).__name__}")
    reading.leave_out(len(others), "other split", "", others)
    return reading
