"""Tables of paths and labels, as spreadsheets save them."""

import csv
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from cambium.data.decoding import is_image_name
from cambium.data.images import ImageSet
from cambium.data.sources import Source
from cambium.data.splits import SPLIT_NAMES, Splits, for_testing
from cambium.errors import CambiumError
from cambium.store.documents import GIB, read_text

HEADER_LINES = 50  # how far down the header is looked for
DELIMITERS = ",;\t|"

# Headings in order of preference, without case, spaces or punctuation.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "imagefile", "photo"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "split": ("split", "set", "subset"),
}
Columns = dict[str, int]


def read_table(path: Path) -> Splits:
    """Relative paths start at the table's folder. A `split` column is optional."""
    parts: dict[str, tuple[list[Source], list[str]]] = {}
    for line, row in _rows(path):
        if empty := [column for column, cell in row.items() if not cell]:
            raise CambiumError(f"{path}, line {line}: the {empty[0]} is empty.")
        split = SPLIT_NAMES.get(row.get("split", "train").lower())
        if split is None:
            raise CambiumError(
                f"{path}, line {line}: the split is train, val or test, not {row['split']!r}."
            )
        sources, labels = parts.setdefault(split, ([], []))
        sources.append(Source.file(os.path.join(path.parent, row["path"].replace("\\", "/"))))
        labels.append(row["label"])
    if "train" not in parts:
        raise CambiumError(f"{path} lists no training images.")
    test = for_testing(parts)
    return Splits(ImageSet.from_names(*parts["train"]), test and ImageSet.from_names(*test))


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    lines = io.StringIO(read_text(path, "a table", GIB), newline=None).readlines()
    start, delimiter, columns, width = _layout(path, lines)
    header = lines[start - 1].strip() if start else None
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            line, cells = start + reader.line_num, [cell.strip() for cell in cells]
            if any("\n" in cells[index] for index in columns.values() if index < len(cells)):
                raise CambiumError(f"{path}, line {line}: a quote above it is not closed.")
            if any(cells[width:]):
                raise CambiumError(
                    f"{path}, line {line}: more than {width} cells. "
                    f"Put quotes around a name that contains {delimiter!r}."
                )
            if any(cells) and lines[line - 1].strip() != header:  # joined files repeat it
                cells += [""] * (width - len(cells))
                yield line, {column: cells[index] for column, index in columns.items()}
    except csv.Error as error:
        raise CambiumError(f"{path}, line {start + reader.line_num}: {error}.") from None


def _layout(path: Path, lines: list[str]) -> tuple[int, str, Columns, int]:
    """The index of the first line of data, the delimiter, the columns and their number."""
    for index, line in enumerate(lines[:HEADER_LINES]):
        for delimiter in DELIMITERS:
            head = line[: csv.field_size_limit()]
            cells = next(csv.reader([head], delimiter=delimiter, skipinitialspace=True), [])
            if columns := _columns(path, cells):
                return index + 1, delimiter, columns, len(cells)
            if len(cells) == 2 and is_image_name(cells[0].strip()):
                return index, delimiter, {"path": 0, "label": 1}, 2
    raise CambiumError(f"{path} needs a header row with the columns 'path' and 'label'.")


def _columns(path: Path, cells: list[str]) -> Columns | None:
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    chosen = {
        column: heading
        for column, accepted in HEADINGS.items()
        if (heading := next((name for name in accepted if name in headings), None))
    }
    if set(chosen) == {"path", "split"}:  # it would pass for a title above paths and labels
        raise CambiumError(f"{path} has no column 'label'.")
    if not {"path", "label"} <= set(chosen):
        return None
    if twice := [heading for heading in chosen.values() if headings.count(heading) > 1]:
        raise CambiumError(f"{path} has two columns called {twice[0]!r}.")
    return {column: headings.index(heading) for column, heading in chosen.items()}
