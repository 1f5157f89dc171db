"""Images that a program already holds: arrays, PIL images, paths, open files and torch datasets."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from cambium.data.archives import Spool, is_archive, open_archive
from cambium.data.decoding import as_arrays
from cambium.data.images import ImageSet
from cambium.data.layouts.base import Choices
from cambium.data.listing import Document, Folder
from cambium.data.names import distinct_class_names
from cambium.data.sources import (
    ArraySource,
    Source,
    column_values,
    content_of,
    is_image_object,
    source_of,
)
from cambium.data.tables.columns import choose_path_column
from cambium.data.tables.frames import SHARD_SUFFIXES, as_table, library_of, read_shard
from cambium.data.tables.table import DataTable
from cambium.errors import CambiumError, some


def read_pair(images: Any, labels: Any, classes: Sequence[str] | None = None) -> ImageSet:
    """Make an image set from images and their labels.

    Args:
        images: An array or tensor of images, or a list or column of arrays, PIL images, paths or
            open files. Pixels are integers in 0..255, `uint16`, or floats in 0..1.
        labels: A name or a whole number for each image.
        classes: The names of the classes, where the labels are indices into this list.

    Returns:
        The labelled images. Classes follow `classes`, or else are sorted by number or by name.

    Example:
        ```python
        images = read_pair(np.zeros((3, 8, 8), np.uint8), [1, 0, 1], classes=["cat", "dog"])
        ```
    """
    if isinstance(images, str | os.PathLike) or not hasattr(images, "__len__"):
        raise CambiumError("With labels, give a list or an array that has one image per label.")
    if (arrays := as_arrays(images)) is not None:
        held = [ArraySource(f"image {row}", pixels) for row, pixels in enumerate(arrays)]
        return _labelled(held, labels, classes)
    sources = [source_of(image, f"image {row}") for row, image in enumerate(column_values(images))]
    return _labelled(sources, labels, classes)


def read_dataset(dataset: Any) -> ImageSet:
    """Read a torch dataset of (image, label). Its `classes`, if it has them, name the labels."""
    rows, base = _unwrap_subsets(dataset)
    keeps_labels = getattr(base, "target_transform", None) is None
    if keeps_labels and _is_plain_image_folder(base):
        labels = [base.samples[row][1] for row in rows]
        return _labelled(_dataset_files(base, rows), labels, base.classes)
    labels = [_item_label(dataset[row]) for row in range(len(dataset))]
    classes = getattr(base, "classes", None) if keeps_labels else None
    return _labelled(_dataset_images(dataset), labels, classes)


def read_unlabelled(inputs: Any) -> ImageSet:
    """Read one image or several. Folders and archives are searched at every depth."""
    if isinstance(inputs, ImageSet):
        return inputs
    if (table := as_table(inputs)) is not None:
        return ImageSet.unlabelled(_table_images(table))
    is_indexed = hasattr(inputs, "__len__") and hasattr(inputs, "__getitem__")
    if is_indexed and "torch" in library_of(inputs) and not hasattr(inputs, "shape"):
        rows, base = _unwrap_subsets(inputs)
        if _is_plain_image_folder(base):
            return ImageSet.unlabelled(_dataset_files(base, rows))
        return ImageSet.unlabelled(_dataset_images(inputs))
    if isinstance(inputs, Mapping) and not is_image_object(inputs):
        keys = some(list(map(repr, inputs)))
        raise CambiumError(f"Give the images themselves, not a mapping. Its keys are {keys}.")
    images = [inputs] if _is_one_image(inputs) else column_values(inputs)
    return ImageSet.unlabelled(
        [source for row, image in enumerate(images) for source in _sources(row, image)]
    )


def _dataset_files(image_folder: Any, rows: Sequence[int]) -> list[Source]:
    return [Source.file(os.fspath(image_folder.samples[row][0])) for row in rows]


def _dataset_images(dataset: Any) -> list[Source]:
    """Return the images of a torch dataset, whose items may come with labels."""
    lock = threading.Lock()  # datasets are written for processes, not threads

    def content(row: int) -> bytes:
        with lock:
            item = dataset[row]
        if isinstance(item, dict):
            return content_of(item.get("image", item))
        return content_of(item[0] if isinstance(item, tuple | list) else item)

    return [Source(f"item {row}", partial(content, row)) for row in range(len(dataset))]


def _item_label(item: Any) -> Any:
    if isinstance(item, dict) and {"image", "label"} <= set(item):
        return item["label"]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise CambiumError("A dataset's items must be (image, label) pairs.")
    return item[1]


def _is_one_image(inputs: Any) -> bool:
    """Tell one image from several.

    Of three axes, NumPy has channels last and torch first; otherwise they are grey images.
    """
    shape: Sequence[int] = getattr(inputs, "shape", ())
    if len(shape) == 3:
        return shape[2] in (1, 3, 4) or (shape[0] == 3 and not isinstance(inputs, np.ndarray))
    if len(shape) > 3:
        return False
    is_path = isinstance(inputs, str | os.PathLike)
    return is_path or is_image_object(inputs) or not hasattr(inputs, "__iter__")


def _sources(row: int, image: Any) -> Iterator[Source]:
    """Yield one image, or all that a folder, an archive or a Parquet file holds."""
    path = os.fspath(image) if isinstance(image, str | os.PathLike) else ""
    if os.path.isdir(path):
        yield from _folder_images(Folder(path))
    elif is_archive(path) and os.path.isfile(path):
        yield from _folder_images(open_archive(path))
    elif path.lower().endswith(SHARD_SUFFIXES) and os.path.isfile(path):
        folder, name = os.path.split(path)
        yield from _table_images(read_shard(Document(Folder(folder), name), Spool()))
    else:
        yield source_of(image, f"image {row}")


def _folder_images(folder: Folder) -> list[Source]:
    try:
        paths = folder.all_image_paths()
    except OSError as error:
        raise CambiumError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not paths:
        raise CambiumError(f"There are no images in {folder}.")
    return list(map(folder.storage.source, paths))


def _table_images(table: DataTable) -> list[Source]:
    if not len(table):
        return []
    try:
        column = choose_path_column(table, Choices(), os.path.isfile)
    except CambiumError:
        column = None
    if column is None:
        raise CambiumError(
            f"Cannot tell which column of {table.name} has the images, or their paths from the "
            f"current folder. Give that column itself: {table.listed_headings()}."
        )
    return [source_of(cell, table.place(row)) for row, cell in enumerate(table.columns[column])]


def _labelled(sources: Sequence[Source], labels: Any, classes: Sequence[str] | None) -> ImageSet:
    """Check a program's labels, which are names or numbers, and pair them with the images."""
    if isinstance(labels, str) or not hasattr(labels, "__len__"):
        raise CambiumError("Labels must be a list or an array with one entry per image.")
    if len(sources) != len(labels) or not sources:
        raise CambiumError(f"There are {len(sources)} images and {len(labels)} labels.")
    if isinstance(labels, np.ndarray) and labels.ndim == 1:
        labels = labels.tolist()
    values = [_label(row, label) for row, label in enumerate(column_values(labels))]
    numbers = [value for value in values if isinstance(value, int)]
    if len(numbers) < len(values):
        return ImageSet.from_names(sources, [str(value) for value in values])
    if classes is None:
        return ImageSet.from_names(sources, list(map(str, numbers)), map(str, sorted(set(numbers))))
    if not 0 <= min(numbers) <= max(numbers) < len(classes):
        raise CambiumError(
            f"Labels span {min(numbers)}..{max(numbers)}: not {len(classes)} classes."
        )
    named = distinct_class_names(classes)
    return ImageSet.from_names(sources, [named[number] for number in numbers], named)


def _label(row: int, label: Any) -> int | str:
    if hasattr(label, "reshape") and len(label.reshape(-1)) == 1:
        label = label.item()
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if not isinstance(label, int | str):
        raise CambiumError(f"The label of image {row} is {label!r}, not a name or a whole number.")
    return label


def _unwrap_subsets(dataset: Any) -> tuple[Sequence[int], Any]:
    """Return the rows that torch's `Subset`s choose, and the dataset within them."""
    from torch.utils.data import Subset

    if not len(dataset):
        raise CambiumError("The dataset is empty.")
    rows: Sequence[int] = range(len(dataset))
    while type(dataset) is Subset:
        rows = [int(dataset.indices[row]) for row in rows]
        dataset = dataset.dataset
    return rows, dataset


def _is_plain_image_folder(dataset: Any) -> bool:
    """Tell whether a dataset's files can go through our decoder, which turns photos upright."""
    from torchvision.datasets import ImageFolder

    return type(dataset) is ImageFolder and dataset.transform is None
