"""The one label of each row. Rows with several are refused, since a photo has one class."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from cambium.data.layouts.base import Choices
from cambium.data.names import distinct_class_names
from cambium.data.read_options import flag
from cambium.data.tables.columns import Columns
from cambium.data.tables.table import FALSE, FRACTION, TRUE, DataTable, as_cell, plain
from cambium.data.vocabulary import UNLABELLED
from cambium.errors import CambiumError, some

LONGEST_LIST = 10_000  # characters in a cell that may be a list written out
# What pandas, spreadsheets and databases write where a value is missing.
MISSING = frozenset({"nan", "NaN", "<NA>", "#N/A", "#REF!", "#VALUE!", "#NAME?", "NULL"})
LEAST_MEASUREMENTS = 20
SEPARATORS = ";|,+& "


def row_labels(table: DataTable, columns: Columns, choices: Choices) -> list[str]:
    """Return each row's label, which is empty where it has none."""
    if columns.label is None:
        return _from_one_hot(table, columns.one_hot)
    labels = []
    parsed: dict[str, list[str]] = {}
    for row, cell in enumerate(table.columns[columns.label]):
        if not isinstance(cell, str):
            listed = _listed_labels(table, row, cell)
        elif cell in parsed:
            listed = parsed[cell]
        else:
            is_literal = choices.allows_as_written([cell])
            listed = parsed[cell] = [cell] if is_literal else _listed_labels(table, row, cell)
        if len(listed) > 1:
            raise CambiumError(_several(table, row, listed))
        labels.append(listed[0] if listed else "")
    if columns.label in table.class_names:
        return _named(table, labels, distinct_class_names(table.class_names[columns.label]))
    distinct = set(labels) - {""}
    if (fault := _not_classes(distinct, len(labels))) and not choices.allows_as_written(distinct):
        raise CambiumError(
            f"{table.name}: the column {columns.label!r} holds {fault}, such as {min(distinct)!r}. "
            f"If they are classes, give {flag('literal_labels', True)}."
        )
    joined = _joined_labels(distinct, columns.label)
    if joined and not choices.allows_as_written(joined):
        row = next(row for row, label in enumerate(labels) if label in joined)
        raise CambiumError(
            f"{_several(table, row, joined[labels[row]])} If {labels[row]!r} is the name of one "
            f"class, give {flag('literal_labels', True)}."
        )
    return labels


def _several(table: DataTable, row: int, labels: list[str]) -> str:
    return (
        f"{table.place(row)}: one photo has several labels, {some(list(map(repr, labels)))}. "
        "Cambium learns one class for each photo."
    )


def _from_one_hot(table: DataTable, headings: tuple[str, ...]) -> list[str]:
    classes = [heading for heading in headings if plain(heading) not in UNLABELLED]
    labels = []
    for row in range(len(table)):
        cells = {name: str(table.columns[name][row]).lower() for name in classes}
        for name, cell in cells.items():
            if cell not in TRUE and cell not in FALSE:
                raise CambiumError(f"{table.place(row)}: the cell under {name!r} is not 0 or 1.")
        marked = [name for name, cell in cells.items() if cell in TRUE]
        if len(marked) > 1:
            advice = f"To learn one column's values, give {flag('label_column', marked[0])}."
            raise CambiumError(f"{_several(table, row, marked)} {advice}")
        labels.append(marked[0] if marked else "")
    return labels


def _listed_labels(table: DataTable, row: int, cell: Any) -> list[str]:
    """Unpack a list, Label Studio's `{"choices": [...]}`, or either of them written as text."""
    if isinstance(cell, str) and cell in MISSING:
        return []
    if isinstance(cell, str) and re.match(r"""\[\s*(['"\]{]|\d+\s*[,\]])|\{\s*['"]""", cell):
        try:
            cell = ast.literal_eval(cell[:LONGEST_LIST])
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return [cell]
    if isinstance(cell, dict) and "choices" in cell:
        cell = cell["choices"]
    values = list(map(as_cell, cell)) if isinstance(cell, list | tuple | set) else [cell]
    if any(isinstance(value, dict) and "x" in value for value in values):
        raise CambiumError(
            f"{table.place(row)}: the label is a region. Export boxes as COCO or YOLO."
        )
    if not all(isinstance(value, str) for value in values):
        raise CambiumError(f"{table.place(row)}: the label is not a name or a whole number.")
    return list(dict.fromkeys(values))


def _named(table: DataTable, labels: list[str], class_names: list[str]) -> list[str]:
    """Replace class numbers by names. Hugging Face marks a hidden label with -1."""
    names = {"": "", "-1": ""} | {str(number): name for number, name in enumerate(class_names)}
    for row, label in enumerate(labels):
        if label not in names:
            raise CambiumError(f"{table.place(row)}: there is no name for the class {label}.")
    return [names[label] for label in labels]


def _not_classes(labels: Collection[str], rows: int) -> str | None:
    """Say what a column of numbers holds, if they cannot be the names of classes."""
    if labels and all(re.fullmatch(r"[\d.]+(,[\d.]+){3}[\d., ]*", label) for label in labels):
        return "boxes in an unsupported format"
    fractions = sum(bool(FRACTION.fullmatch(label)) for label in labels)
    return "measurements" if fractions >= max(LEAST_MEASUREMENTS, rows / 2) else None


def _joined_labels(labels: set[str], heading: str) -> dict[str, list[str]]:
    """Return the cells that join several labels, with the parts of each.

    A separator alone shows nothing: `Milk, 1L` and `hot dog` are single classes. The sign of a list
    is that its parts also occur alone, or at other places in other cells.
    """
    for separator in SEPARATORS:
        parts = {label: [part.strip() for part in label.split(separator)] for label in labels}
        lists = {label: each for label, each in parts.items() if len(each) > 1 and all(each)}
        places = defaultdict(set)
        for each in lists.values():
            for place, part in enumerate(each):
                places[part].add(place)
        apart = {part for part, seen in places.items() if part in labels or len(seen) > 1}
        are_numbers = separator != "," and all(map(str.isdecimal, places))  # not decimal commas
        if plain(heading) == "tags" or are_numbers:
            joined = lists
        elif separator in ";|":
            joined = {label: each for label, each in lists.items() if apart.intersection(each)}
        elif separator == ",":
            joined = {label: each for label, each in lists.items() if apart.issuperset(each)}
        else:
            joined = {label: each for label, each in lists.items() if labels.issuperset(each)}
            # Among many names of several words, a few happen to be made of other names.
            if 2 * len(joined) < len(lists):
                joined = {}
        if joined:
            return joined
    return {}
