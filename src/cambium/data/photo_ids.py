"""Telling photos apart by their pixels, so that a change of metadata alone makes no new photo."""

import hashlib
import threading
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from cambium.data.bit_depth import FULL_RANGE, value_span
from cambium.data.decoding import Photo, open_image, raw_header
from cambium.data.sources import ID_BYTES
from cambium.data.view import View

STRIP_PIXELS = 2**20  # hashed at a time, which spares a copy of the whole image
HUGE_PIXELS = 50_000_000
_one_huge_photo = threading.Lock()  # each takes up to two gigabytes while it is turned upright

FACTS = np.dtype(
    [
        ("plain_id", f"V{ID_BYTES}"),  # of the upright pixels, as 8-bit RGB
        ("exact_id", f"V{ID_BYTES}"),  # also of the colour profile and all 16 bits
        ("has_profile", "<i4"),
        ("is_deep", "<i4"),
        ("span", "<i4", 2),  # the lowest and highest 16-bit values
    ]
)
"""What decoding a photo in full shows, whatever the model."""


class PhotoKey(NamedTuple):
    """The two hashes by which a model knows a photo. A match of either makes it the same photo.

    Earlier formats hold the file's alone, and it is also what matches where two releases of a JPEG
    library round differently.
    """

    file: bytes
    pixels: bytes


def facts_of(content: bytes) -> bytes:
    """Decode a file in full, and return one record of `FACTS`."""
    width, height = open_image(content).size
    with _one_huge_photo if width * height > HUGE_PIXELS else nullcontext():
        photo = Photo.read(content)
        image = photo.rgb(FULL_RANGE, colour_profiles=False)
        digest = hashlib.sha256(raw_header((image.height, image.width, 3)))
        rows = max(1, STRIP_PIXELS // image.width)
        for top in range(0, image.height, rows):
            digest.update(
                image.crop((0, top, image.width, min(top + rows, image.height))).tobytes()
            )
    plain_id = digest.digest()[:ID_BYTES]
    span = (0, 0)
    if photo.profile:
        digest.update(photo.profile)
    if photo.deep is not None:
        digest.update(photo.deep.astype("<u2").tobytes())
        span = value_span(photo.deep)
    exact_id = digest.digest()[:ID_BYTES]
    facts = (plain_id, exact_id, photo.profile is not None, photo.deep is not None, span)
    return np.array([facts], FACTS).tobytes()


def id_of_array(pixels: np.ndarray) -> bytes:
    """Return the hash that a lossless file of these uint8 (H, W, 1 or 3) would have."""
    rgb = pixels.repeat(3 // pixels.shape[2], axis=2)
    return hashlib.sha256(raw_header(rgb.shape) + rgb.tobytes()).digest()[:ID_BYTES]


def pixel_ids(facts: np.ndarray, view: View) -> list[bytes]:
    """Return each photo's hash. What the view does not look at is no part of it."""
    by_profile = (facts["has_profile"] > 0) & view.applies_profiles
    by_depth = (facts["is_deep"] > 0) & (view.pixel_range != FULL_RANGE)
    ids: list[bytes] = np.where(
        by_profile | by_depth, facts["exact_id"], facts["plain_id"]
    ).tolist()
    return ids
