"""Bringing what earlier formats stored up to the present one.

Format 2 packed the exemplars, which `ImageMemory.restored` does for format 1.
Format 3 added the choices of decoding, the hashes of pixels, the calibration photos, the reading
options and the number of versions to keep, and took the metadata out of exemplars.
"""

import contextlib
from typing import Any

import numpy as np
import torch

from cambium.data.bit_depth import FULL_RANGE
from cambium.data.images import ImageSet
from cambium.data.photo_ids import PhotoKey
from cambium.data.view import View
from cambium.errors import CambiumError
from cambium.methods.base import Method
from cambium.model.ledger import BLOCK_ROWS, Ledger
from cambium.parts.memory import ImageMemory
from cambium.store.versions import Manifest

SAME_FEATURES = (
    2e-3  # relative to their length; the rounding to 16 bits moves them by a tenth of it
)


def current_record(manifest: Manifest) -> dict[str, Any]:
    """Returns the manifest's record as the present format would have it."""
    record = manifest.record
    if manifest.format < 3 and isinstance(record.get("view"), dict):
        decoding = {"colour_profiles": False, "pixel_range": FULL_RANGE}
        record = record | {"view": decoding | record["view"]}
    return record


def strip_exemplars(method: Method, view: View) -> None:
    """Stores the method's images anew, which takes out their metadata."""
    for memory in method.modules():
        if isinstance(memory, ImageMemory) and len(memory):
            with contextlib.suppress(CambiumError):  # HEIC without its extra must still open
                memory.replace(memory.images(view))


def keys_by_features(
    method: Method, ledger: Ledger, images: ImageSet, keys: list[PhotoKey]
) -> list[PhotoKey]:
    """Finds the photos that an earlier format knows by files which have been retagged since.

    Such rows have no hash of pixels, but retagging leaves a photo's features as they were. This
    returns the key that each such row would have today.
    """
    rows, known = ledger.rows_without_pixel_hash(), ledger.rows_of(keys)
    unknown = [position for position, key in enumerate(keys) if key.pixels not in known]
    if not (len(rows) and unknown and ledger.has_features):
        return []
    offered, matches = method.encode(images.subset(unknown)).float(), []
    for part in np.split(rows, range(BLOCK_ROWS, len(rows), BLOCK_ROWS)):
        stored, stored_keys = ledger.features(part).float(), ledger.keys_at(part)
        nearest = torch.cdist(stored, offered).argmin(1)
        is_same = (stored - offered[nearest]).norm(dim=1) <= SAME_FEATURES * stored.norm(dim=1)
        for row in is_same.nonzero()[:, 0].tolist():
            matches.append(PhotoKey(stored_keys[row].file, keys[unknown[nearest[row]]].pixels))
    return matches
