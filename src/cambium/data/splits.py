"""Training and test images, and the names that people give them."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from cambium.data.images import ImageSet

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
}

Part = TypeVar("Part")


class Splits(NamedTuple):
    train: ImageSet
    test: ImageSet | None = None


def for_testing(splits: Mapping[str, Part]) -> Part | None:
    """`val` stands in where there is no `test`."""
    return splits.get("test", splits.get("val"))
