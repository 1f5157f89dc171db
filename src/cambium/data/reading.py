"""Reading labelled images of any kind: `read` chooses the reader, and says what it found."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cambium.data import named, names
from cambium.data.archives import is_archive, open_archive
from cambium.data.images import ImageSet
from cambium.data.layouts import read_path
from cambium.data.layouts.base import (
    Choices,
    Reading,
    as_splits,
    describe_reading,
)
from cambium.data.layouts.data_frames import read_frames
from cambium.data.layouts.domain_folders import read_domains
from cambium.data.listing import Folder
from cambium.data.named.synbols import SYNBOLS_SUFFIXES, read_synbols
from cambium.data.objects import read_dataset, read_pair
from cambium.data.read_options import Purpose, ReadOptions
from cambium.data.splits import Splits
from cambium.errors import CambiumError, printable, suggestion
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

    Returns:
        The training images, and the test images if the data has any.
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
            reading = read_domains(_domains_folder(data), choices)
        elif is_path:
            reading = _read_name_or_path(data, data_dir, choices)
        else:
            reading = _read_object(data, choices)
    except OSError as error:
        raise CambiumError(f"Cannot read {error.filename or name}: {error.strerror}.") from error
    splits = as_splits(reading, name, choices, purpose)
    if not choices.literal_labels:
        known = known_classes if purpose == "learn" else ()
        names.require_one_spelling(splits.train.classes, known)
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
) -> Reading:
    path = Path(data).expanduser()
    dataset = named.find_dataset(data) if isinstance(data, str) else None
    if dataset and not path.exists():
        return Reading("a named dataset", ready=dataset.load(data_dir))
    if dataset:
        raise CambiumError(
            f"{data!r} is both a named dataset and a path here. Write ./{data} for the path, "
            f"or {named.NAMED_PREFIX}{data} for the dataset."
        )
    if not os.fspath(data) or not path.exists():
        hint = suggestion(str(data).removeprefix(named.NAMED_PREFIX), named.DATASETS)
        raise CambiumError(f"{os.fspath(data)!r} is no folder, table or named dataset.{hint}")
    if path.suffix.lower() in SYNBOLS_SUFFIXES and not path.is_dir():
        return Reading("a Synbols file", ready=read_synbols(path))
    return read_path(path, choices)


def _read_object(data: Any, choices: Choices) -> Reading:
    if isinstance(data, tuple) and len(data) == 2:
        return Reading("images with labels", ready=Splits(read_pair(*data)))
    if reading := read_frames(data, choices):
        return reading
    if hasattr(data, "shape"):
        raise CambiumError("An array of images needs its labels too.")
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, dict):
        return Reading("a torch dataset", ready=Splits(read_dataset(data)))
    raise CambiumError(
        f"Cannot read images from a {type(data).__name__}. Give a folder, an archive, a table, a "
        "data frame, a dataset's name, a Hugging Face or torch dataset, or (images, labels)."
    )
