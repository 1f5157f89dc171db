"""The seeded test split for data that has none."""

import hashlib
from collections import defaultdict

import numpy as np

from cambium.data.images import ImageSet


def stratified_split(images: ImageSet, test_share: float, seed: int) -> tuple[ImageSet, ImageSet]:
    """Holds out a share of each class: at least one image, and never all.

    Images are ranked by a hash of seed and content, so file names and their order do not matter
    and copies of an image within a class stay on one side.
    """
    pairs = list(zip(images.labels.tolist(), images.ids, strict=True))
    members: dict[int, set[bytes]] = defaultdict(set)
    for label, image_id in pairs:
        members[label].add(image_id)
    held_out: set[tuple[int, bytes]] = set()
    for label, ids in members.items():
        ranked = sorted(ids, key=lambda image_id: hashlib.sha256(b"%d" % seed + image_id).digest())
        count = min(len(ids) - 1, max(1, round(test_share * len(ids))))
        held_out.update((label, image_id) for image_id in ranked[:count])
    is_test = np.array([pair in held_out for pair in pairs], bool)
    return images.subset(~is_test), images.subset(is_test)
