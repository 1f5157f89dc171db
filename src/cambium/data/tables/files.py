"""Tables in text files: CSV, lists of `path label`, JSON records and Label Studio's tasks."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from cambium.data.decoding import EXTENSIONS, is_image_name
from cambium.data.listing import Document
from cambium.data.tables.table import HEADINGS, ID_HEADINGS, DataTable, plain
from cambium.errors import CambiumError
from cambium.store.documents import GIB

TABLE_LIMIT = ("a table", GIB)
HEADER_LINES = 50  # how far down the header is looked for
DELIMITERS = ",;\t|"
SPACE = " "
END_OF_PATH = re.compile(rf"\.({'|'.join(sorted(EXTENSIONS))})[\"']?(?=\s|$)", re.IGNORECASE)

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


class TableStart(NamedTuple):
    """Where a table begins."""

    line: int
    delimiter: str
    headed: bool


def read_text_table(document: Document) -> DataTable:
    """Read a table as a spreadsheet saves it, or a list of `path label`."""
    lines = io.StringIO(document.text(*TABLE_LIMIT), newline=None).readlines()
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
    return DataTable(document.path, columns, numbers, start.headed)


def _rows(
    document: Document, lines: list[str], start: TableStart
) -> Iterator[tuple[int, list[str]]]:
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
    """Split one line into its cells."""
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


def _find_start(lines: list[str]) -> TableStart | None:
    """Find the header, or the first row if there is none. Titles may stand above either."""
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = _cells(line, delimiter)
            if _has_path_heading(cells) and any(plain(cell) in HEADINGS["label"] for cell in cells):
                return TableStart(index, delimiter, headed=True)
        if beside_image := _delimiter_beside_image(line):
            return _start_at_or_above(lines, index, beside_image)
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


def _start_at_or_above(lines: list[str], index: int, delimiter: str) -> TableStart:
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
            return TableStart(above, delimiter, headed=True)
    if rows and delimiter != SPACE and len(rows[0][1]) >= least:
        return TableStart(rows[0][0], delimiter, headed=True)
    return TableStart(index, delimiter, headed=False)


def _has_path_heading(cells: list[str]) -> bool:
    return any(plain(cell) in (*HEADINGS["path"], *ID_HEADINGS) for cell in cells)


def _start_without_extensions(lines: list[str]) -> TableStart | None:
    """Find the start of a table that names its images by ids."""
    starts = [
        (TableStart(index, delimiter, headed=True), cells)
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
        return TableStart(index, ",", _has_path_heading([lines[index]]))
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


class OtherJsonError(CambiumError):
    """A file is sound JSON, but no list of images."""


def parse_json(document: Document) -> Any:
    """Parse a JSON file. JSON Lines give a list, whatever the file's extension."""
    text = document.text(*TABLE_LIMIT)
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
        records = []
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            try:
                if line.strip():
                    records.append(json.loads(line))
            except json.JSONDecodeError as error:
                raise ValueError(f"{error.msg} in line {number}") from None
        return records
    except (ValueError, RecursionError) as error:
        raise CambiumError(f"{document} is not valid JSON: {error}.") from None


def read_json_table(document: Document) -> DataTable:
    """Read records, a mapping from paths to labels, or Label Studio's tasks."""
    content = parse_json(document)
    if isinstance(content, dict) and content and all(map(is_image_name, content)):
        content = [{"path": path, "label": label} for path, label in content.items()]
    elif isinstance(content, dict) and document.suffix != ".json":
        content = [content]  # JSON Lines of one line
    if not isinstance(content, list) or not all(isinstance(each, dict) for each in content):
        raise OtherJsonError(
            f"{document} is JSON of an unsupported layout. Cambium reads a list of records with "
            "a path and a label each, Label Studio's exports, and COCO."
        )
    if content and all(isinstance(each.get("data"), dict) for each in content):
        try:
            content = [_flatten_task(document, task) for task in content]
        except (AttributeError, KeyError, TypeError) as error:
            raise CambiumError(f"{document} is not as Label Studio writes it: {error!r}.") from None
        content = [row for rows in content for row in rows]
    return DataTable.from_records(document.path, content)


def _flatten_task(document: Document, task: dict[str, Any]) -> list[dict[str, Any]]:
    """Give a Label Studio task a row for each annotation, as its JSON-MIN export does.

    Predictions are a model's guesses, and skipped annotations are none, so neither gives a label.
    """
    annotations = task.get("annotations") or task.get("completions") or []
    annotations = [each for each in annotations if not each.get("was_cancelled")]
    annotations = [each for each in annotations if each.get("ground_truth")] or annotations
    rows = []
    for annotation in annotations:
        row = {**task["data"], "annotation_id": annotation.get("id", "")}
        for result in annotation.get("result") or []:
            value = result.get("value", {})
            if "x" in value or "points" in value or "rle" in value:
                raise CambiumError(
                    f"{document} labels regions. Export them from Label Studio as COCO or YOLO."
                )
            if "choices" in value:
                row[str(result.get("from_name") or "choice")] = value["choices"]
            elif "taxonomy" in value:
                row[str(result.get("from_name") or "choice")] = [
                    path[-1] for path in value["taxonomy"]
                ]
        rows.append(row)
    return rows or [{**task["data"], "annotation_id": ""}]
