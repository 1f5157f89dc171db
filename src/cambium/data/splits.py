"""Training and test images."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeVar

from cambium.data.images import ImageSet

Split = Literal["train", "val", "test"]
Part = TypeVar("Part")


class Splits(NamedTuple):
    train: ImageSet
    test: ImageSet | None = None


def for_testing(splits: Mapping[Split, Part]) -> Part | None:
    """Return the test split, or the validation split where there is none."""
    return splits.get("test", splits.get("val"))
