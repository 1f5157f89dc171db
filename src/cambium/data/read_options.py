"""The choices that settle how ambiguous data is read."""

import shlex
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from cambium.settings import Settings

Purpose = Literal["learn", "test", "run"]
"""Which splits a caller uses: the training one, the held-out one if there is one, or both."""

Column = Annotated[str, Field(coerce_numbers_to_str=True)]
"""A heading, or a position from 1 in a table without a header."""


class ReadOptions(Settings):
    """Which columns of a table, and which level of nested folders, hold what."""

    path_column: Column | None = None
    """The column with each image's path, id or content."""
    label_column: Column | None = None
    """The column with each image's class."""
    split_column: Column | None = None
    """The column that tells training rows from test rows, or `none`."""
    class_level: PositiveInt | Literal["last"] | None = None
    """The level of nested folders that names the classes: 1 is the top, `last` holds the images."""
    literal_labels: bool | None = None
    """Take labels as written: `cat;dog` is one class, and `007` and `7` are two."""


def flag(option: str, value: object = None) -> str:
    """Spell an option for a message, as the command line and as Python take it."""
    dashed = "--" + option.replace("_", "-")
    if value is None:
        return f"{dashed} (in Python, {option}=)"
    if value is True:
        return f"{dashed} (in Python, {option}=True)"
    return f"{dashed} {shlex.quote(str(value))} (in Python, {option}={value!r})"
