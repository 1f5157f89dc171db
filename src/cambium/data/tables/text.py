"""Tables in text files: as spreadsheets save them, or as lists of `path label`."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from cambium.data.decoding import EXTENSIONS, is_image_name
from cambium.data.listing import Document
from cambium.data.tables.table import HEADINGS, ID_HEADINGS, Table, plain
from cambium.errors import CambiumError
from cambium.store.documents import GIB

LIMIT = ("a table", GIB)
HEADER_LINES = 50  # how far down the header is looked for
DELIMITERS = ",;\t|"
SPACE = " "
END_OF_PATH = re.compile(rf"\.({'|'.join(sorted(EXTENSIONS))})[\"']?(?=\s|$)", re.IGNORECASE)


class Start(NamedTuple):
    """Where a table begins."""

    line: int
    delimiter: str
    headed: bool


def read_text_table(document: Document) -> Table:
    lines = io.StringIO(document.text(*LIMIT), newline=None).readlines()
    start = _find_start([line[: csv.field_size_limit()] for line in lines[:HEADER_LINES]])
    if start is None:
        raise CambiumError(f"{document} needs a header row with the columns 'path' and 'label'.")
    first = _cells(lines[start.line], start.delimiter)
    if not start.headed:
        first = [str(number) for number in range(1, len(first) + 1)]
    headings = _distinct_headings(document, first)
    width = len(headings)
    rows, numbers = [], []
    for number, cells in _rows(document, lines, start):
        if any(cells[width:]):
            raise CambiumError(
                f"{document}, line {number}: more than {width} cells. "
                f"Put quotes around a name that contains {start.delimiter!r}."
            )
        if any(cells) and not (start.headed and cells == first):  # joined files repeat the header
            rows.append(cells + [""] * (width - len(cells)))
            numbers.append(number)
    columns = {heading: [row[index] for row in rows] for index, heading in enumerate(headings)}
    return Table(document.path, columns, numbers, start.headed)


def _rows(document: Document, lines: list[str], start: Start) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each line of data, and its cells."""
    skipped = start.line + start.headed
    if start.delimiter == SPACE:
        for number, line in enumerate(lines[skipped:], skipped + 1):
            if not line.startswith("# "):
                yield number, _cells(line, SPACE)
        return
    reader = csv.reader(lines[skipped:], delimiter=start.delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield skipped + reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise CambiumError(f"{document}, line {skipped + reader.line_num}: {error}.") from None


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter != SPACE:
        reader = csv.reader(
            [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
        )
        return [cell.strip() for cell in next(reader, [])]
    # A path may have spaces, and so may a name after it. Numbers are columns of their own.
    end = END_OF_PATH.search(line)
    if end is None:
        return line.split()
    path = line[: end.end()].strip().strip("\"'")
    rest = line[end.end() :].split()
    if all(re.fullmatch(r"-?[\d.]+", word) for word in rest):
        return [path, *rest]
    return [path, " ".join(rest).strip('"')]


def _find_start(lines: list[str]) -> Start | None:
    """Find the header, or the first row if there is none. Titles may stand above either."""
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = _cells(line, delimiter)
            if _has_path_heading(cells) and any(plain(cell) in HEADINGS["label"] for cell in cells):
                return Start(index, delimiter, headed=True)
        if delimiter_found := _delimiter_beside_image(line):
            return _start_at_or_above(lines, index, delimiter_found)
    return _start_without_extensions(lines)


def _delimiter_beside_image(line: str) -> str | None:
    """Return the delimiter of a line that names an image file."""
    if line.startswith("# "):
        return None
    for delimiter in DELIMITERS:
        cells = _cells(line, delimiter)
        if len(cells) > 1 and any(map(is_image_name, cells)):
            return delimiter
    return SPACE if END_OF_PATH.search(line) else None


def _start_at_or_above(lines: list[str], index: int, delimiter: str) -> Start:
    """Find the header above the first image: by a known heading, or as the nearest full row."""
    width = sum(map(bool, _cells(lines[index], delimiter)))
    rows = [(above, list(filter(None, _cells(lines[above], delimiter)))) for above in range(index)]
    rows = [(above, cells) for above, cells in reversed(rows) if cells]
    # pandas leaves its index without a heading.
    least = width if delimiter == SPACE else max(2, width - 1)
    for above, cells in rows:
        if _has_path_heading(cells) and (
            len(cells) == least or (delimiter != SPACE and len(cells) > least)
        ):
            return Start(above, delimiter, headed=True)
    if rows and delimiter != SPACE and len(rows[0][1]) >= least:
        return Start(rows[0][0], delimiter, headed=True)
    return Start(index, delimiter, headed=False)


def _has_path_heading(cells: list[str]) -> bool:
    return any(plain(cell) in (*HEADINGS["path"], *ID_HEADINGS) for cell in cells)


def _start_without_extensions(lines: list[str]) -> Start | None:
    """Find the start of a table that names its images by ids."""
    starts = [
        (Start(index, delimiter, headed=True), cells)
        for delimiters in (DELIMITERS, SPACE)
        for index, line in enumerate(lines)
        for delimiter in delimiters
        if not line.startswith("# ") and sum(map(bool, cells := _cells(line, delimiter))) > 1
    ]
    for start, cells in starts:
        if _has_path_heading(cells) and (
            start.delimiter != SPACE or starts[0][0].delimiter == SPACE
        ):
            return start
    if not starts:  # one column
        index = next((index for index, line in enumerate(lines) if line.strip()), None)
        if index is None:
            return None
        return Start(index, ",", _has_path_heading([lines[index]]))
    start, cells = starts[0]
    return start._replace(headed=not any(map(str.isdigit, cells[0])) and "/" not in cells[0])


def _distinct_headings(document: Document, cells: list[str]) -> list[str]:
    """Name the columns that have no heading, or the heading of an earlier one."""
    headings: dict[str, None] = {}
    seen = set()
    for number, cell in enumerate(cells, 1):
        if plain(cell) in seen and any(plain(cell) in known for known in HEADINGS.values()):
            raise CambiumError(f"{document} has two columns called {plain(cell)!r}.")
        seen.add(plain(cell))
        headings[cell if cell and cell not in headings else f"Unnamed: {number}"] = None
    return list(headings)
