"""The names of a classifier's outputs, as people keep them: lists, mappings, tables and text."""

import ast
import csv
import json
import logging
import re
from collections import Counter
from collections.abc import KeysView, Mapping, Sequence, ValuesView
from numbers import Integral
from pathlib import Path
from typing import Any

from cambium.data import names
from cambium.errors import CambiumError, some
from cambium.store.documents import MIB, read_text

log = logging.getLogger(__name__)

# A list or dict in JSON or Python, perhaps assigned to a variable.
LITERAL = re.compile(r"""\s*(?:\w+\s*=\s*)?([\[{]\s*["'\d\[{].*[\]}])[\s;]*""", re.DOTALL)
PYTHON_LIMIT = 2 * MIB  # Python's parser needs some hundred times the size of its text.
# Where Hugging Face, timm, torchvision, Keras and Teachable Machine keep labels in a larger file.
LABEL_KEYS = (
    *("id2label", "label2id", "label_names", "class_to_idx", "idx_to_class", "class_indices"),
    *("class_names", "classes", "labels", "names"),
)
LONG_LIST = 100  # From here on a repeated name is a homonym, as in ImageNet, rather than a slip.

MOST_HEADING_LINES = 5
LIST_DELIMITERS = "\t;|,"
SYNSET = re.compile(r"n\d{8}")
OUTPUT_NUMBER = re.compile(r"\d{1,9}(?:\.0+)?")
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

Cells = Sequence[str]


def read_label_list(path: Path, outputs: int | None = None) -> list[str]:
    """Read the class names from JSON, a Python literal, a table or lines of text.

    The number of `outputs` tells whether a first line such as `label` is a heading or a class.
    """
    text = read_text(path, "a list of labels", 16 * MIB)
    try:
        if literal := LITERAL.fullmatch(text):
            return in_output_order(_parse_literal(literal[1]))
        if path.suffix.lower() == ".json":
            return in_output_order(_parse_literal(text))
        labels = _names_in_text(text)
        if len(labels) - 1 == outputs and _is_name_heading(labels[0]):
            labels = labels[1:]
        return in_output_order(labels)
    except CambiumError as error:
        raise CambiumError(f"{path}: {error}") from None


def in_output_order(labels: Any) -> list[str]:
    """Return distinct class names from a list, or a mapping between names and output numbers."""
    if isinstance(labels, Mapping):
        nested = (labels[key] for key in LABEL_KEYS if isinstance(labels.get(key), Mapping | list))
        labels = next(nested, labels)
    if isinstance(labels, Mapping):
        labels = _ordered_by_number(labels)
    elif isinstance(labels, KeysView | ValuesView | range):
        labels = list(labels)
    elif hasattr(labels, "tolist"):  # An array, such as scikit-learn's `classes_`.
        labels = labels.tolist()
    if not isinstance(labels, list | tuple):
        raise CambiumError("Labels are a list of names, or a mapping of names and 0, 1, 2 and on.")
    names.require_few_enough(len(labels))
    return _made_distinct([_name(label) for label in labels])


def _parse_literal(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        fault = f"It is neither valid JSON ({error}) nor a Python list or dict"
    if len(text) > PYTHON_LIMIT:
        raise CambiumError(f"{fault} of up to {PYTHON_LIMIT // MIB} MiB.")
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise CambiumError(f"{fault}.") from None


def _ordered_by_number(mapping: Mapping[Any, Any]) -> list[Any]:
    """Order a mapping in either direction.

    Numbers from 1 are refused. They are usually folder names, which a loader sorts as text
    (1, 10, 2), so they do not give the order of the outputs.
    """
    directions = [list(mapping.items()), [(number, name) for name, number in mapping.items()]]
    if all(isinstance(value, Integral) for value in mapping.values()):
        directions.reverse()  # In Keras's {"1": 0, "0": 1}, the keys are the names.
    numbers = [str(number) for number in range(len(mapping))]
    for pairs in directions:
        by_number = {str(number): name for number, name in pairs}
        if by_number.keys() == set(numbers):
            return [by_number[number] for number in numbers]
    entries = some([f"{key!r}: {value!r}"[:40] for key, value in mapping.items()], 3)
    raise CambiumError(
        f"A mapping of labels must number the outputs 0 to {len(mapping) - 1}, each once, "
        f"but this one has {entries}."
    )


def _name(label: Any) -> str:
    match label:
        case [str(synset), str(name)] if SYNSET.fullmatch(synset):  # imagenet_class_index.json
            return names.checked(name)
        case str() | Integral():
            return names.checked(str(label))
    raise CambiumError(f"Each label must be a name or a whole number, not {repr(label)[:60]}.")


def _made_distinct(labels: list[str]) -> list[str]:
    """Add the output's number to the homonyms of a long list, and refuse any other repeat."""
    numbered = names.distinct_class_names(labels)
    homonyms = [repr(new) for old, new in zip(labels, numbered, strict=True) if new != old]
    if homonyms and len(labels) >= LONG_LIST and 2 * len(homonyms) < len(labels):
        labels = numbered
        renamed = some(homonyms, 6)
        log.warning("Outputs that share a name now have their number after it: %s.", renamed)
    if repeated := [repr(name) for name, count in Counter(labels).items() if count > 1]:
        raise CambiumError(f"The labels have {some(repeated)} more than once.")
    names.require_distinct(labels)
    return labels


def _names_in_text(text: str) -> list[str]:
    """Return the names in the order of their numbers, or else in the order of their lines."""
    padding = LIST_DELIMITERS + ' "\xa0'
    lines = [line.strip(" ") for line in text.splitlines() if line.strip(padding)]
    lines = [line for line in lines if not DECORATION.fullmatch(line)]
    names.require_few_enough(len(lines) - MOST_HEADING_LINES)
    for line in lines:
        if line.count('"') % 2 and OPEN_QUOTE.search(line):
            raise CambiumError(f"A quote in {line[:40]!r} is not closed. Keep a name on one line.")
    for delimiter in LIST_DELIMITERS:
        if labels := _from_table(lines, delimiter):
            return labels
    lines = [names.tidy(line) for line in lines]
    labels = _from_numbered_lines(lines) or _from_plain_lines(lines)
    return [_unquoted(label) for label in _without_synsets(labels)]


def _is_name_heading(cell: str) -> bool:
    return names.outline(cell).rstrip(":") in NAME_HEADINGS


def _from_table(lines: list[str], delimiter: str) -> list[str] | None:
    """Return the names in a table, or None unless the lines are one with this delimiter."""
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
        if row != ["", "0"] and any(map(OUTPUT_NUMBER.fullmatch, row))
    )
    start = next(numbered, len(rows))
    has_numbers = any(all(map(OUTPUT_NUMBER.fullmatch, cells)) for cells in _columns(rows[start:]))
    if has_numbers and start <= MOST_HEADING_LINES and len(rows) - start > 1:
        return _names_in_rows(rows[start:], rows[start - 1] if start else [], numbered=True)
    if titles or not is_tight:
        return None  # These are names that contain the delimiter.
    if any(map(_is_name_heading, rows[0])) and sum(map(bool, rows[0])) > 1:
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


def _columns(rows: Sequence[Cells]) -> list[Cells]:
    return list(zip(*rows, strict=False))


def _names_in_rows(rows: Sequence[Cells], header: Cells, numbered: bool) -> list[str]:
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


def _number_column(columns: dict[int, Cells], headings: dict[int, str]) -> int | None:
    """Find the column that numbers the outputs. It is None if headings show that there is none."""
    whole = [place for place, cells in columns.items() if all(map(OUTPUT_NUMBER.fullmatch, cells))]
    headed = [place for place in whole if NUMBER_HEADING.fullmatch(headings.get(place, ""))]
    headed = headed or [place for place in whole if headings.get(place) in ("label", "class")]
    if len(whole) == len(columns) == 2 and not headed:  # The names are numbers too.
        return whole[0]
    is_optional = not headed and any(map(_is_name_heading, headings.values()))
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


def _name_column(columns: dict[int, Cells], headings: dict[int, str]) -> Cells:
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
        if not headings.get(place) or _is_name_heading(headings[place])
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


def _counts_from(first: int, numbers: Cells) -> bool:
    return sorted(map(float, numbers)) == list(range(first, first + len(numbers)))


def _order_of(numbers: Cells) -> list[int]:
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
