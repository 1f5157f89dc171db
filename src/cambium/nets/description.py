"""What is known of a backbone without loading it, which takes seconds."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from cambium.errors import CambiumError
from cambium.nets.locating import Architecture
from cambium.store import files, fingerprints
from cambium.store.documents import read_json

Weights = Mapping[str, Tensor]


class Description(BaseModel):
    """What a saved model and a result record of their backbone."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    architecture: Architecture
    hub_name: str | None
    """The name to download it by; None for weights from a local file."""
    fingerprint: str
    """Of the checkpoint's tensors."""
    size: int
    """The side of the input in pixels."""
    width: int
    """The length of the pooled feature."""
    depth: int | None
    """The number of blocks of a plain ViT; None for any other net."""


class Memo(BaseModel):
    """Kept in the cache folder: a run whose features are all cached then needs no net."""

    description: Description
    path: Path
    stamp: tuple[int, ...]

    @classmethod
    def recalled(cls, memo: Path) -> Self | None:
        """None if the memo is missing or damaged, or its weights' file has changed."""
        with contextlib.suppress(CambiumError, OSError, ValueError, TypeError):
            checksum, content = read_json(memo)
            if checksum == fingerprints.of_json(content):
                known = cls.model_validate(content)
                return known if known.stamp == files.stamp(known.path) else None
        return None

    def write(self, memo: Path) -> None:
        content = self.model_dump(mode="json")
        with contextlib.suppress(CambiumError, OSError):  # a read-only cache only costs time
            files.inside(files.cache_folder(), memo.parent.name)
            text = json.dumps([fingerprints.of_json(content), content])
            files.write_atomically(memo, text.encode())

    def read(self) -> Weights:
        from cambium.nets.checkpoints import read_weights

        weights = read_weights(self.path)
        touched = files.stamp(self.path) != self.stamp
        if touched and fingerprints.of_tensors(weights) != self.description.fingerprint:
            raise CambiumError(f"The weights in {self.path} have changed while in use.")
        return weights
