"""Images that a program already holds: arrays, PIL images, lists of paths and torch datasets."""

import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from cambium.data.decoding import as_arrays, as_file
from cambium.data.folders import image_files
from cambium.data.images import ImageSet
from cambium.data.sources import ArraySource, Source
from cambium.errors import CambiumError


def read_pair(images: Any, labels: Any, classes: Sequence[str] | None = None) -> ImageSet:
    """`images` has one entry per label. With `classes`, labels are indices into it."""
    if isinstance(images, str | os.PathLike) or not hasattr(images, "__len__"):
        raise CambiumError("With labels, give a list or an array that has one image per label.")
    if (arrays := as_arrays(images)) is not None:
        held = [ArraySource(f"image {row}", pixels) for row, pixels in enumerate(arrays)]
        return _labelled(held, labels, classes)
    return _labelled([_source(row, image) for row, image in enumerate(images)], labels, classes)


def read_dataset(dataset: Any) -> ImageSet:
    """A torch dataset of (image, label). Its `classes`, if it has them, name the labels."""
    rows, base = _unwrap_subsets(dataset)
    if getattr(base, "target_transform", None) is None and _is_plain_image_folder(base):
        paths, targets = zip(*(base.samples[row] for row in rows), strict=True)
        return read_pair(paths, targets, base.classes)
    lock = threading.Lock()  # datasets are written for processes, not threads

    def item(row: int) -> tuple[Any, Any]:
        with lock:
            found = dataset[row]
        if isinstance(found, dict) and {"image", "label"} <= set(found):
            return found["image"], found["label"]
        if not isinstance(found, tuple | list) or len(found) < 2:
            raise CambiumError("A dataset's items must be (image, label) pairs.")
        return found[0], found[1]

    def content(row: int) -> bytes:
        return _content(item(row)[0])

    sources = [Source(f"item {row}", partial(content, row)) for row in range(len(dataset))]
    renumbered = getattr(base, "target_transform", None) is not None
    classes = None if renumbered else getattr(base, "classes", None)
    return _labelled(sources, [item(row)[1] for row in range(len(dataset))], classes)


def read_unlabelled(inputs: Any) -> ImageSet:
    """One image or several. Folders are searched recursively."""
    if isinstance(inputs, ImageSet):
        return inputs
    sources: list[Source] = []
    for row, image in enumerate([inputs] if _is_one_image(inputs) else inputs):
        if isinstance(image, str | os.PathLike) and os.path.isdir(image):
            if not (files := list(image_files(os.fspath(image)))):
                raise CambiumError(f"There are no images in {image}.")
            sources += map(Source.file, files)
        else:
            sources.append(_source(row, image))
    return ImageSet.unlabelled(sources)


def _is_one_image(inputs: Any) -> bool:
    """Of three axes, NumPy has channels last and torch first; otherwise they are grey images."""
    shape: Sequence[int] = getattr(inputs, "shape", ())
    if len(shape) == 3:
        return shape[2] in (1, 3, 4) or (shape[0] == 3 and not isinstance(inputs, np.ndarray))
    single = isinstance(inputs, str | bytes | os.PathLike | Image.Image)
    return single or len(shape) == 2 or not hasattr(inputs, "__iter__")


def _source(row: int, image: Any) -> Source:
    if isinstance(image, str | os.PathLike):
        return Source.file(os.fspath(image))
    return Source(f"image {row}", partial(_content, image))


def _content(image: Any) -> bytes:
    if isinstance(image, str | os.PathLike):
        return Source.file(os.fspath(image)).read()
    return image if isinstance(image, bytes) else as_file(image)


def _labelled(sources: Sequence[Source], labels: Any, classes: Sequence[str] | None) -> ImageSet:
    if isinstance(labels, str) or not hasattr(labels, "__len__"):
        raise CambiumError("Labels must be a list or an array with one entry per image.")
    if len(sources) != len(labels) or not sources:
        raise CambiumError(f"There are {len(sources)} images and {len(labels)} labels.")
    if isinstance(labels, np.ndarray) and labels.ndim == 1:
        labels = labels.tolist()
    values = [_label(row, label) for row, label in enumerate(labels)]
    numbers = [value for value in values if isinstance(value, int)]
    if len(numbers) < len(values):
        return ImageSet.from_names(sources, [str(value) for value in values])
    if classes is None:
        return ImageSet.from_names(sources, list(map(str, numbers)), map(str, sorted(set(numbers))))
    if not 0 <= min(numbers) <= max(numbers) < len(classes):
        raise CambiumError(
            f"Labels span {min(numbers)}..{max(numbers)}: not {len(classes)} classes."
        )
    named = [str(name) for name in classes]
    if len(set(named)) < len(named):  # ImageNet has two classes called "crane"
        named = [
            f"{name} ({row})" if named.count(name) > 1 else name for row, name in enumerate(named)
        ]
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
    from torch.utils.data import Subset

    if not len(dataset):
        raise CambiumError("The dataset is empty.")
    rows: Sequence[int] = range(len(dataset))
    while type(dataset) is Subset:
        rows, dataset = [int(dataset.indices[row]) for row in rows], dataset.dataset
    return rows, dataset


def _is_plain_image_folder(dataset: Any) -> bool:
    """Its files go through our decoder, which unlike torchvision's turns photos upright."""
    from torchvision.datasets import ImageFolder

    return type(dataset) is ImageFolder and dataset.transform is None
