"""Training and test images, and the seeded split for data that has none."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Literal, NamedTuple

import numpy as np

from cambium.data.images import ImageSet

Split = Literal["train", "val", "test"]
HELD_OUT: tuple[Split, ...] = ("test", "val")
"""The splits that are never learnt."""

CopyGroups = Mapping[tuple[int, bytes], bytes]
"""From the label and id of a re-saved copy to the id that stands for its whole group."""


class Splits(NamedTuple):
    """A dataset's training images, and its test images if it has any.

    Attributes:
        train: The images to learn.
        test: The images to test on. Without them, a run holds out a share of `train`.

    Example:
        ```python
        train = read_pair(images[:200], labels[:200])
        splits = Splits(train, test=read_pair(images[200:], labels[200:]))
        ```
    """

    train: ImageSet
    test: ImageSet | None = None


def tested_split(splits: Container[Split]) -> Split | None:
    """Return "test" if it is among the splits, or else "val" if that is."""
    return next((split for split in HELD_OUT if split in splits), None)


def stratified_split(
    images: ImageSet, test_share: float, seed: int, groups: CopyGroups | None = None
) -> tuple[ImageSet, ImageSet]:
    """Hold out a share of each class's photos: at least one, and never all.

    Photos are ranked by a hash of seed and content, so file names and their order do not matter.
    Identical images within a class count as one photo, and so do those of one of the `groups`.
    """
    pairs = list(zip(images.labels.tolist(), images.ids, strict=True))
    if groups:
        pairs = [(label, groups.get((label, image_id), image_id)) for label, image_id in pairs]
    ids_by_label: dict[int, set[bytes]] = defaultdict(set)
    for label, image_id in pairs:
        ids_by_label[label].add(image_id)
    held_out: set[tuple[int, bytes]] = set()
    for label, ids in ids_by_label.items():
        ranked = sorted(ids, key=lambda image_id: hashlib.sha256(b"%d" % seed + image_id).digest())
        count = min(len(ids) - 1, max(1, round(test_share * len(ids))))
        held_out.update((label, image_id) for image_id in ranked[:count])
    is_test = np.array([pair in held_out for pair in pairs], bool)
    return images.subset(~is_test), images.subset(is_test)
