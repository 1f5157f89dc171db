"""Class names in plain text: one on each line, numbered lines, or a table with a row for each."""

import csv
import re
from collections.abc import Sequence

from cambium.data import names
from cambium.errors import CambiumError, some

MOST_HEADING_LINES = 5
DELIMITERS = "\t;|,"
SYNSET = re.compile(r"n\d{8}")
WHOLE_NUMBER = re.compile(r"\d{1,9}(?:\.0+)?")
NUMBER = re.compile(r"[-+]?\d[\d.,]*\s?%?")
NUMBER_FIRST = re.compile(r"(?P<number>\d{1,9})(?: ?[:=] ?|[.)] | - | )(?P<name>.+)")
NAME_FIRST = re.compile(r"(?P<name>.+?)(?: ?[:=] ?| - | )(?P<number>\d{1,9})")
QUOTED = re.compile(r"""(["'])(.*)\1,?""")
OPEN_QUOTE = re.compile(r'(^|[,;|\t])"[^"]*$')
DECORATION = re.compile(r"sep=.|```\w*")  # Excel's hint, and Markdown's fence.
# A row of a numbered list or table, in the forms that a name alone would hardly have.
NUMBERED_ROW = re.compile(r"(\d{1,9})[,;:| ]\D.*|.*\D[,;|](\d{1,9})")
# Headings as `names.outline` spells them. Earlier names are preferred to later ones.
NAME_HEADINGS = (
    *("classname", "labelname", "displayname", "categoryname", "name"),
    *("label", "class", "category", "classnames", "names", "labels", "classes"),
)
NUMBER_HEADING = re.compile(r"(class|label|category|output)?(id|idx|index|number|no)|output")

Row = Sequence[str]


def names_in_text(text: str) -> list[str]:
    """Return the names in the order of their numbers, or else in the order of their lines."""
    lines = [line.strip(" ") for line in text.splitlines() if line.strip(DELIMITERS + ' "\xa0')]
    lines = [line for line in lines if not DECORATION.fullmatch(line)]
    names.require_few_enough(len(lines) - MOST_HEADING_LINES)
    for line in lines:
        if line.count('"') % 2 and OPEN_QUOTE.search(line):
            raise CambiumError(f"A quote in {line[:40]!r} is not closed. Keep a name on one line.")
    for delimiter in DELIMITERS:
        if labels := _from_table(lines, delimiter):
            return labels
    lines = [names.tidy(line) for line in lines]
    labels = _from_numbered_lines(lines) or _from_plain_lines(lines)
    return [_unquoted(label) for label in _without_synsets(labels)]


def is_name_heading(cell: str) -> bool:
    return names.outline(cell).rstrip(":") in NAME_HEADINGS


def _from_table(lines: list[str], delimiter: str) -> list[str] | None:
    """Return None unless the lines are a table with this delimiter."""
    titles = next((n for n, line in enumerate(lines) if delimiter in line), len(lines))
    body = lines[titles:]
    if not body or titles > MOST_HEADING_LINES or not all(delimiter in line for line in body):
        return None
    # In `0,Milk, 1L` only the first comma parts two cells.
    is_tight = all(re.search(re.escape(delimiter) + "(?! )", line) for line in body)
    rows = [_cells(line, delimiter, join_spaced=is_tight and delimiter == ",") for line in body]
    if len(set(map(len, rows))) > 1:  # Stray spaces may have joined cells that belong apart.
        split_rows = [_cells(line, delimiter, join_spaced=False) for line in body]
        rows = split_rows if len(set(map(len, split_rows))) == 1 else rows
    if len(lines) == 1:
        return [cell for cell in rows[0] if cell]
    # pandas heads a series with `,0`, which is not the row of output 0.
    numbered = (
        n
        for n, row in enumerate(rows)
        if row != ["", "0"] and any(map(WHOLE_NUMBER.fullmatch, row))
    )
    start = next(numbered, len(rows))
    has_numbers = any(all(map(WHOLE_NUMBER.fullmatch, cells)) for cells in _columns(rows[start:]))
    if has_numbers and start <= MOST_HEADING_LINES and len(rows) - start > 1:
        return _names_in_rows(rows[start:], rows[start - 1] if start else [], numbered=True)
    if titles or not is_tight:
        return None  # These are names that contain the delimiter.
    if any(map(is_name_heading, rows[0])) and sum(map(bool, rows[0])) > 1:
        return _names_in_rows(rows[1:], rows[0], numbered=False)
    return _names_in_rows(rows, [], numbered=False)


def _cells(line: str, delimiter: str, join_spaced: bool) -> list[str]:
    try:
        parts = next(csv.reader([line], delimiter=delimiter, skipinitialspace=not join_spaced))
    except csv.Error as error:
        raise CambiumError(f"The line {line[:40]!r} cannot be read: {error}.") from None
    cells: list[list[str]] = []
    for part in parts:
        if join_spaced and cells and part.startswith(" "):
            cells[-1].append(part)
        else:
            cells.append([part])
    return [_unquoted(delimiter.join(cell).strip()) for cell in cells]


def _columns(rows: Sequence[Row]) -> list[Row]:
    return list(zip(*rows, strict=False))


def _names_in_rows(rows: Sequence[Row], header: Row, numbered: bool) -> list[str]:
    columns = dict(enumerate(_columns(rows)))
    if longer := [row for row in rows if any(row[len(columns) :])]:
        raise CambiumError(
            f"The row {some(longer[0], 8)} has more cells than others. Put a name that contains "
            "the separator in double quotes."
        )
    headings = {place: names.outline(cell) for place, cell in enumerate(header)}
    order = list(range(len(rows)))
    if numbered and (place := _number_column(columns, headings)) is not None:
        order = _order_of(columns.pop(place))
    labels = _name_column(columns, headings)
    return [labels[row] for row in order]


def _number_column(columns: dict[int, Row], headings: dict[int, str]) -> int | None:
    """Find the column that numbers the outputs. It is None if headings show that there is none."""
    whole = [place for place, cells in columns.items() if all(map(WHOLE_NUMBER.fullmatch, cells))]
    headed = [place for place in whole if NUMBER_HEADING.fullmatch(headings.get(place, ""))]
    headed = headed or [place for place in whole if headings.get(place) in ("label", "class")]
    if len(whole) == len(columns) == 2 and not headed:  # The names are numbers too.
        return whole[0]
    is_optional = not headed and any(map(is_name_heading, headings.values()))
    # Under an unknown heading, numbers from 1 may well count photos.
    for first in (0,) if is_optional else (0, 1):
        if counting := [place for place in headed or whole if _counts_from(first, columns[place])]:
            if len({columns[place] for place in counting}) > 1:
                raise CambiumError("Several columns could number the outputs. Keep only one.")
            return counting[0]
    if not is_optional:
        return (headed or whole)[0]
    for place in whole:
        cells = list(columns[place])
        if _counts_from(1, cells) and cells != sorted(cells, key=float):
            raise CambiumError(
                f"It is unclear whether the column {headings.get(place)!r} numbers the outputs. "
                "Call it `id` if it does, or else remove it."
            )
    return None


def _name_column(columns: dict[int, Row], headings: dict[int, str]) -> Row:
    filled = {place: cells for place, cells in columns.items() if any(cells)}
    worded = {
        place: cells
        for place, cells in filled.items()
        if not all(NUMBER.fullmatch(cell) or SYNSET.fullmatch(cell) for cell in cells)
    }
    for heading in NAME_HEADINGS:
        for place, cells in filled.items():
            if headings.get(place) == heading and (place in worded or "name" in heading):
                return cells
    # Numbers can be names, but not in a column whose heading says otherwise, such as `count`.
    unheaded = [
        cells
        for place, cells in filled.items()
        if not headings.get(place) or is_name_heading(headings[place])
    ]
    candidates = list(worded.values()) or unheaded
    if len(candidates) != 1:
        first_row = some([repr(cells[0]) for cells in candidates])
        raise CambiumError(
            f"It is unclear which column has the names: {first_row or 'none seems to'}. Add a "
            "header that calls it `name`, or put names that contain the separator in double quotes."
        )
    return candidates[0]


def _from_numbered_lines(lines: list[str]) -> list[str] | None:
    """Read lines such as `0 cat`, `1: dog` or `eel 2`. Return None if the numbers are in names."""
    for pattern in (NUMBER_FIRST, NAME_FIRST):
        matches = [pattern.fullmatch(line) for line in lines]
        rows = [match for match in matches if match]
        headings = len(lines) - len(rows)
        if len(rows) < 2 or headings > MOST_HEADING_LINES or any(matches[:headings]):
            continue
        if 2 * len({row["name"] for row in rows}) <= len(rows):  # `Grade 0`, `Grade 1`
            continue
        numbers = [row["number"] for row in rows]
        # Without an output 0, only an unbroken count sets numbers apart from names like `7 Up`.
        if "0" in numbers or _counts_from(0, numbers) or _counts_from(1, numbers):
            return [rows[row]["name"] for row in _order_of(numbers)]
    return None


def _from_plain_lines(lines: list[str]) -> list[str]:
    """Return the lines as names, unless they are a numbered list with a faulty line."""
    matches = [NUMBERED_ROW.fullmatch(line) for line in lines]
    numbers = [match[1] or match[2] for match in matches if match]
    is_mostly_numbered = 2 * len(numbers) > len(lines) > len(numbers)
    if is_mostly_numbered and all(int(number) <= len(lines) for number in numbers):
        line = lines[matches.index(None)]
        raise CambiumError(f"Most lines have an output's number, but {line[:40]!r} has none.")
    return lines


def _counts_from(first: int, numbers: Row) -> bool:
    return sorted(map(float, numbers)) == list(range(first, first + len(numbers)))


def _order_of(numbers: Row) -> list[int]:
    """Return the rows' positions, sorted by the output numbers that they give."""
    if not (_counts_from(0, numbers) or _counts_from(1, numbers)):
        raise CambiumError(
            f"The numbers {some(numbers)} do not count the outputs from 0 or 1 without a gap or "
            "a repeat. Correct them, or give a name on each line, in the order of the outputs. "
            "Put a name in double quotes if its number is part of it."
        )
    return sorted(range(len(numbers)), key=lambda row: float(numbers[row]))


def _without_synsets(labels: list[str]) -> list[str]:
    """Drop the WordNet ids of `n01440764 tench`, as in LOC_synset_mapping.txt."""
    parts = [label.partition(" ") for label in labels]
    if not all(SYNSET.fullmatch(synset) and name for synset, _, name in parts):
        return labels
    if parts and all(NUMBER_FIRST.fullmatch(name) for _, _, name in parts):
        raise CambiumError(
            "These are the ILSVRC's own class numbers, but most classifiers order their outputs "
            "by synset. Give LOC_synset_mapping.txt, or a name on each line."
        )
    return [name for _, _, name in parts]


def _unquoted(text: str) -> str:
    quoted = QUOTED.fullmatch(text)
    return quoted[2].replace('""', '"') if quoted else text
