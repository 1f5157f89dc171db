"""The training and test images of a run, checked and described."""

import hashlib
import logging
import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cambium.data import duplicates
from cambium.data.images import ImageSet
from cambium.data.named import NAMED_PREFIX
from cambium.data.read_options import ReadOptions
from cambium.data.reading import read
from cambium.data.splits import Splits, stratified_split
from cambium.encoders.screening import ImageValidator
from cambium.errors import CambiumError, some
from cambium.experiments.copy_groups import copy_groups
from cambium.experiments.options import RunOptions
from cambium.parts.exemplars import rows_by_class

log = logging.getLogger(__name__)

DECIDING = {"data", "test_data", "data_dir", "test_share", "split_seed", "validation", "scenario"}
DECIDING |= {"domains", "skip_unreadable", "train_per_class", "test_per_class", "plugins"}
DECIDING |= set(ReadOptions.model_fields)
"""The options that decide a run's images."""


@dataclass(frozen=True)
class BenchmarkData:
    """The images of a run. Both sets are numbered alike, and every class has a training image."""

    train: ImageSet
    test: ImageSet
    description: dict[str, Any]


def list_images(options: RunOptions, shown: bool = False) -> Splits:
    """List the run's images without opening them. `shown` prints what was found."""
    data, test_data, reading = options.data, options.test_data, options.for_reading()
    read_data = partial(
        read, data_dir=options.data_dir, shown=shown, by_domain=options.reads_domains
    )
    train, test = read_data(data, options=reading, purpose="run")
    if test_data is not None:
        given = read_data(test_data, remembered=reading, purpose="test")
        test = given.train if given.test is None else given.test
    return Splits(train, test)


def prepare(listed: Splits, options: RunOptions, validator: ImageValidator) -> BenchmarkData:
    """Check the listed images, and split off test or validation images where they are needed."""
    limits = (options.train_per_class, options.test_per_class) if listed.test else (None, None)
    sets = [
        _first(each, most) for each, most in zip(listed, limits, strict=True) if each is not None
    ]
    unread = bool(options.validation and listed.test)
    if unread:  # the test images are not even opened
        sets = sets[:1]
    (train, *tests), skipped = validator.check(*sets, skip=options.skip_unreadable)
    train = train.numbered_as([train.classes[label] for label in train.present])
    groups = copy_groups(train, validator, options.cache) if options.validation or not tests else {}
    if tests:
        test = tests[0].numbered_as(train.classes)
    elif not unread:
        train, test = stratified_split(train, options.test_share, options.split_seed, groups)
        train, test = _first(train, options.train_per_class), _first(test, options.test_per_class)
    if options.validation:
        train, test = stratified_split(train, options.validation, options.split_seed + 1, groups)
    if not len(test):
        raise CambiumError("No image is left for testing: every class has only one, or its copies.")
    if untested := sorted(set(train.present) - set(test.present)):
        log.warning("Learnt but never tested: %s.", some([train.classes[c] for c in untested]))
    named = isinstance(options.data, str | os.PathLike)
    description = {
        "name": os.fspath(options.data).removeprefix(NAMED_PREFIX)
        if named
        else type(options.data).__name__,
        "fingerprint": fingerprint(train, test),
        "train_images": len(train),
        "test_images": len(test),
        "split": None
        if tests or unread
        else {"test_share": options.test_share, "seed": options.split_seed},
        **options.model_dump(include={"validation"}, exclude_none=True),
        **options.for_reading().model_dump(exclude_defaults=True),
        "skipped": skipped,
        # Reported but kept: published figures include them.
        "in_both_splits": duplicates.in_both_splits(train, test),
        "under_several_labels": duplicates.under_several_labels(train + test),
    }
    return BenchmarkData(train, test, description)


def _first(images: ImageSet, most: int | None) -> ImageSet:
    """Return the first so many images of each class."""
    if most is None or not len(images):
        return images
    return images.subset(
        np.sort(np.concatenate([rows[:most] for rows in rows_by_class(images.labels)]))
    )


def fingerprint(*sets: ImageSet) -> str:
    """Return a hash of the images' content, labels and order, but not of their file names."""
    digest = hashlib.sha256()
    for images in sets:
        digest.update(repr((len(images), images.classes)).encode())
        digest.update(b"".join(images.ids) + images.labels.astype("<i8").tobytes())
    return digest.hexdigest()
