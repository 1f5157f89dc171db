"""The choices that settle how ambiguous data is read."""

from typing import Literal

from pydantic import PositiveInt

from cambium.settings import Settings

Purpose = Literal["learn", "test", "run"]
"""Which splits a caller uses: the training one, the held-out one if there is one, or both."""


class ReadOptions(Settings):
    """Which columns of a table, and which level of nested folders, hold what."""

    path_column: str | None = None
    """The column with each image's path, id or content."""
    label_column: str | None = None
    """The column with each image's class."""
    split_column: str | None = None
    """The column that tells training rows from test rows."""
    class_level: PositiveInt | Literal["last"] | None = None
    """The level of nested folders that names the classes: 1 is the top, `last` holds the images."""
