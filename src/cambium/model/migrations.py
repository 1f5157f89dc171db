"""Bringing what earlier formats stored up to the present one.

Format 2 packed the exemplars. Format 3 added the choices of decoding, the hashes of pixels, the
calibration photos, the reading options and the number of versions to keep. It also took the
metadata out of exemplars, and gave every frozen method a head of its own.

Torch is imported late here, since reading a record needs none.
"""

from __future__ import annotations

import contextlib
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from cambium.data.bit_depth import FULL_RANGE
from cambium.data.photo_ids import PhotoKey
from cambium.errors import CambiumError

if TYPE_CHECKING:
    from torch import Tensor

    from cambium.data.images import ImageSet
    from cambium.methods.base.method import Method
    from cambium.model.ledger import Ledger
    from cambium.store.versions import Manifest

SAME_FEATURES = 2e-3  # of their length; rounding to 16 bits moves them by a tenth of that
COMPARED_ROWS = 2048  # at a time
BEFORE_FORMAT_3 = {
    "head_start": "random",
    "least_crop": None,
    "scale_batch_size": False,
    "scale_epochs": False,
}


def current_record(manifest: Manifest) -> dict[str, Any]:
    """Return the manifest's record as the present format would have it."""
    record = manifest.record
    if manifest.format < 3 and isinstance(record.get("view"), dict):
        decoding = {"colour_profiles": False, "pixel_range": FULL_RANGE}
        record = record | {"view": decoding | record["view"]}
    return record


def current_settings(
    settings: dict[str, Any], format: int, method_class: type[Method]
) -> dict[str, Any]:
    """Return a method's settings, with those that are newer than the format as it then behaved."""
    if format >= 3:
        return settings
    fields = method_class.Settings.model_fields
    return {name: value for name, value in BEFORE_FORMAT_3.items() if name in fields} | settings


def current_state(state: dict[str, Tensor], format: int, method: Method) -> dict[str, Tensor]:
    """Return a method's saved tensors as the present format would have them."""
    from cambium.parts.memory import ImageMemory

    if format >= 3:
        return state
    if method.feature_head is not None:
        state = {_under_head(name): tensor for name, tensor in state.items()}
    for name, module in method.named_modules():
        if isinstance(module, ImageMemory):
            state = _with_current_images(state, f"{name}.", "ranks" in module.tensors)
    return state


def ledger_knowing(
    method: Method, ledger: Ledger, images: ImageSet, keys: list[PhotoKey]
) -> Ledger:
    """Return the ledger, with the hash of its pixels for each of these that it has as a file only.

    Where the file has been retagged since, its hash no longer matches, but its features do.
    """
    import torch

    ledger = ledger.identified(keys)
    rows = ledger.rows_without_pixel_hash()
    if not (len(rows) and ledger.has_features):
        return ledger
    known = ledger.rows_of(keys)
    others = [
        at for at, key in enumerate(keys) if key.pixels not in known and key.file != key.pixels
    ]
    if not others:
        return ledger
    offered, matches = method.encode(images.subset(others)).float(), []
    for part in np.split(rows, range(COMPARED_ROWS, len(rows), COMPARED_ROWS)):
        stored, stored_keys = ledger.features(part).float(), ledger.keys_at(part)
        nearest = torch.cdist(stored, offered).argmin(1)
        is_same = (stored - offered[nearest]).norm(dim=1) <= SAME_FEATURES * stored.norm(dim=1)
        for row in is_same.nonzero()[:, 0].tolist():
            matches.append(PhotoKey(stored_keys[row].file, keys[others[nearest[row]]].pixels))
    return ledger.identified(matches)


def _under_head(name: str) -> str:
    """Return a frozen method's tensor's present name: all but the encoder's are the head's."""
    if name.startswith(("adapted.", "head.")):
        return name
    return "head." + re.sub(r"^lift\.", "projection.", name)


def _with_current_images(
    state: dict[str, Tensor], prefix: str, is_ranked: bool
) -> dict[str, Tensor]:
    """Return the state with one memory's images in a single block, and without their metadata."""
    import torch

    from cambium.data.metadata import without_metadata
    from cambium.parts.memory import packed_files

    labels = state[f"{prefix}labels"]
    if f"{prefix}file0" in state:  # format 1 has a tensor for each image
        files = [state.pop(f"{prefix}file{slot}") for slot in range(len(labels))]
    else:
        files, block = [], 0
        while (ends := state.pop(f"{prefix}ends{block}", None)) is not None:
            files += state.pop(f"{prefix}bytes{block}").tensor_split(ends)[:-1]
            block += 1
    contents = [file.numpy().tobytes() for file in files]
    for index, content in enumerate(contents):
        with contextlib.suppress(CambiumError):  # HEIC without its extra must still open
            contents[index] = without_metadata(content)
    state[f"{prefix}bytes0"], state[f"{prefix}ends0"] = packed_files(contents)
    if is_ranked and f"{prefix}ranks" not in state:  # format 1 lacks the classes' sizes
        state[f"{prefix}ranks"] = ranks = torch.zeros(len(labels))
        for label, count in zip(*labels.unique(return_counts=True), strict=True):
            ranks[labels == label] = (torch.arange(count) + 0.5) / count
    return state
