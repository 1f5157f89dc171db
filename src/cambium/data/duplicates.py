"""Counting identical files where they distort a result: under several labels, or in two splits."""

import logging

import numpy as np

from cambium.data.images import ImageSet
from cambium.data.sources import ID_BYTES
from cambium.errors import some

log = logging.getLogger(__name__)

PAIRS_SHOWN = 3


def under_several_labels(images: ImageSet) -> int:
    """Count the files that have several labels, and name the first few in a note."""
    return _reported("under several labels", images, images.labels)


def in_both_splits(train: ImageSet, test: ImageSet) -> int:
    """Count the files that are in both sets, and name the first few in a note."""
    sides = np.repeat([0, 1], [len(train), len(test)])
    return _reported("in both training and test data", train + test, sides)


def _reported(where: str, images: ImageSet, groups: np.ndarray) -> int:
    ids = np.frombuffer(b"".join(images.ids), f"S{ID_BYTES}")
    _, firsts, copy_of = np.unique(ids, return_index=True, return_inverse=True)
    strays = np.flatnonzero(groups != groups[firsts][copy_of])
    strays = np.sort(strays[np.unique(copy_of[strays], return_index=True)[1]])
    if len(strays):
        both = zip(firsts[copy_of[strays]].tolist(), strays.tolist(), strict=True)
        pairs = [" = ".join(images.sources[row].name for row in pair) for pair in both]
        log.warning("Identical images %s, all kept: %s.", where, some(pairs, PAIRS_SHOWN))
    return len(strays)
