"""A table, whatever format it came in."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from cambium.data.decoding import is_image_name
from cambium.data.read_options import flag
from cambium.data.sources import Source
from cambium.data.vocabulary import word_set
from cambium.errors import CambiumError, some

# Headings in order of preference, without case, spaces or punctuation.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "imagefile", "photo"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "split": ("split", "set", "subset"),
}
# These may head paths or ids, but often head something else.
ID_HEADINGS = (
    *("filepaths", "paths", "files", "filenames", "fname", "images", "img", "imgpath", "imgname"),
    *("imagename", "imageid", "imgid", "fileid", "photoid", "imageurl", "url", "name"),
    *("idcode", "id"),
)
FRACTION = re.compile(r"-?\d*\.\d*[1-9]0*")  # a measurement, where `2.0` may be a class
TRUE = word_set("true yes y t x 1 1.0")
FALSE = word_set("false no n f 0 0.0") | {""}


@lru_cache(2**12)
def plain(heading: str) -> str:
    """Reduce a heading to its letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", heading.lower())


def as_cell(value: Any) -> Any:
    """Turn a single value into text, which is empty if it is missing. Keep lists and images."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "ndim", None) in (0, 1) and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if isinstance(value, int | float) else value


@dataclass(eq=False)
class DataTable:
    """Columns of cells. A cell is text, a list, a mapping or the `Source` of an image."""

    name: str
    columns: dict[str, list[Any]]
    lines: Sequence[int] | None = None
    """The line of each row, in a text file."""
    headed: bool = True
    """Without a header, the columns are called 1, 2 and so on."""
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For columns of class numbers, the names that the format stores."""

    @classmethod
    def from_records(cls, name: str, records: Iterable[Mapping[str, Any]]) -> Self:
        """Build a table from a mapping for each row."""
        rows = list(records)
        headings = dict.fromkeys(heading for row in rows for heading in row)
        return cls(name, {key: [as_cell(row.get(key)) for row in rows] for key in headings})

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def place(self, row: int) -> str:
        """Say where a row is, for a message."""
        if self.lines is None:
            return f"{self.name}, row {row + 1}"
        return f"{self.name}, line {self.lines[row]}"

    def find(self, heading: str) -> str | None:
        """Return the column that a user means by a heading, in whatever case."""
        if heading in self.columns:
            return heading
        return next((each for each in self.columns if plain(each) == plain(heading)), None)

    def given(self, option: str, heading: str) -> str:
        """Return the column that an option names, or refuse and name those that there are."""
        column = self.find(heading)
        if column is None:
            numbered = "" if self.headed else "It has no header. "
            raise CambiumError(
                f"{self.name} has no column {heading!r} for {flag(option)}. "
                f"{numbered}Its columns are {self.listed_headings()}."
            )
        return column

    def remembered(self, heading: str | None) -> str | None:
        """Return the column of an earlier choice, if this table has it and it is not empty."""
        column = None if heading is None else self.find(heading)
        return column if column and self.sample(column) else None

    def listed_headings(self) -> str:
        return some(list(map(repr, self.columns)), 20)

    def headed_as(self, headings: Iterable[str]) -> list[str]:
        """Return the columns with these plain headings, in the order of `headings`."""
        return [each for wanted in headings for each in self.columns if plain(each) == wanted]

    def sample(self, column: str, count: int = 20) -> list[Any]:
        """Return a few cells that are not empty, from all over a column."""
        cells = self.columns[column]
        return [cell for cell in cells[:: max(1, len(cells) // count)] if cell != ""]

    def distinct(self, column: str) -> set[str]:
        """Return the different texts in a column."""
        return {cell for cell in self.columns[column] if isinstance(cell, str)}

    @property
    def is_from_roboflow(self) -> bool:
        return os.path.basename(self.name).lower() == "_classes.csv"

    @property
    def is_from_label_studio(self) -> bool:
        return "annotation_id" in self.columns

    def is_boolean(self, column: str) -> bool:
        """Tell whether every cell of a column says true or false."""
        values = {value.lower() for value in self.distinct(column)}
        return values <= TRUE | FALSE and bool(values - {""})

    def names_images(self, column: str) -> bool:
        """Tell whether a column has the names or addresses of image files."""
        cells = self.sample(column)
        return any(
            isinstance(cell, str)
            and is_image_name(cell.partition("?d=")[2] or cell.partition("?")[0])
            for cell in cells
        )

    def holds_images(self, column: str) -> bool:
        """Tell whether a column has the images themselves."""
        return any(isinstance(cell, Source) for cell in self.sample(column))
