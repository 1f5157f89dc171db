"""The re-saved copies within each class of a dataset, remembered between runs."""

import hashlib
import logging
from collections.abc import Callable

import numpy as np
import torch

from cambium import progress
from cambium.data import copies, decoding
from cambium.data.bit_depth import PixelRange
from cambium.data.images import ImageSet
from cambium.data.sources import ID_BYTES, Source
from cambium.data.splits import CopyGroups
from cambium.data.view import View
from cambium.encoders.cache import FeatureTable
from cambium.encoders.screening import ImageValidator
from cambium.engine.threads import prefetch_map
from cambium.errors import counted, some
from cambium.parts.exemplars import rows_by_class

log = logging.getLogger(__name__)

VERSION = 1  # part of the cache's key: raise it when `copies` groups differently
IMAGES_PER_TASK = 32
NAMED = 3


def copy_groups(images: ImageSet, validator: ImageValidator, cached: bool) -> CopyGroups:
    """Group each class's images by content alone, and give a note on the copies.

    The cache holds no pixels: only each image's group, under a key made from its whole class.
    """
    table = FeatureTable(f"copies-{VERSION}-{decoding.VERSION}" if cached else None, width=1)
    pixel_range = validator.settled(
        View(), images
    ).pixel_range  # thermal images are flat without it
    groups, pairs = {}, []
    with progress.bar("Finding copies", len(images), validator.shown) as advance:
        for rows in rows_by_class(images.labels):
            by_id = {source.id: source for source in images.subset(rows).sources}
            sources = [by_id[image_id] for image_id in sorted(by_id)]
            firsts = _first_rows(sources, pixel_range, table, validator.workers, advance)
            for row in np.flatnonzero(firsts != np.arange(len(sources))):
                copy, first = sources[row], sources[firsts[row]]
                groups[int(images.labels[rows[0]]), copy.id] = first.id
                pairs.append(f"{first.name} = {copy.name}")
    table.flush()
    if pairs:
        count = counted(len(pairs), "re-saved image")
        log.warning("The split keeps %s with the original: %s.", count, some(pairs, NAMED))
    return groups


def _first_rows(
    sources: list[Source],
    pixel_range: PixelRange | None,
    table: FeatureTable,
    workers: int,
    advance: Callable[[int], None],
) -> np.ndarray:
    """Return `copies.group_copies` for one class, from the table if it is there."""
    whole = hashlib.sha256(
        repr(pixel_range).encode() + b"".join(each.id for each in sources)
    ).digest()
    keys = [hashlib.sha256(whole + source.id).digest()[:ID_BYTES] for source in sources]
    firsts = np.full(len(sources), -1)
    for positions, values in table.find(keys):
        firsts[positions] = values[:, 0].numpy()
    if (firsts >= 0).all():
        advance(len(sources))
        return firsts

    def shrink(start: int) -> np.ndarray:
        task = sources[start : start + IMAGES_PER_TASK]
        return np.stack([copies.thumbnail(source, pixel_range) for source in task])

    thumbnails = np.empty((len(sources), copies.SIDE, copies.SIDE, 3), np.uint8)
    starts = range(0, len(sources), IMAGES_PER_TASK)
    for start, part in zip(starts, prefetch_map(shrink, starts, workers), strict=True):
        thumbnails[start : start + len(part)] = part
        advance(len(part))
    firsts = copies.group_copies(sources, thumbnails, pixel_range)
    table.add(keys, torch.from_numpy(firsts).float()[:, None])
    return firsts
