"""A sequence of labels, as people keep one: a column of a table, a line, JSON or a NumPy file."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cambium.data import names
from cambium.data.tables.files import DELIMITERS, HEADER_LINES
from cambium.data.tables.table import HEADINGS, plain
from cambium.errors import CambiumError, suggestion
from cambium.store.documents import MIB, read_array, read_text

SEQUENCE_LIMIT = ("a sequence", 256 * MIB)


def read_label_sequence(path: Path, classes: Sequence[str]) -> np.ndarray:
    """Return the position in `classes` of each label in a file.

    Labels are names, the last parts of nested names, or else positions themselves.
    """
    ends = [name.rpartition("/")[2] for name in classes]
    known = {names.key(end): row for row, end in enumerate(ends) if ends.count(end) == 1}
    known |= {names.key(name): row for row, name in enumerate(classes)}
    entries = _entries(path, known)
    keys = {entry: names.key(entry.replace("\\", "/")) for entry in dict.fromkeys(entries)}
    if not keys:
        raise CambiumError(f"{path} holds no labels.")
    if not any(key in known for key in keys.values()):
        known = {str(row): row for row in range(len(classes))}
    for entry, key in keys.items():
        if key not in known:
            hint = suggestion(key, known) or f" They are {classes[0]!r} to {classes[-1]!r}."
            place = entries.index(entry) + 1
            raise CambiumError(
                f"{path}: label {place}, {entry[:60]!r}, is none of the classes.{hint}"
            )
    rows = {entry: known[key] for entry, key in keys.items()}
    return np.array([rows[entry] for entry in entries])


def _entries(path: Path, known: dict[str, int]) -> list[str]:
    try:
        if path.suffix.lower() == ".npy":
            return list(map(str, read_array(path, *SEQUENCE_LIMIT).squeeze().tolist()))
        text = read_text(path, *SEQUENCE_LIMIT)
        if text.lstrip().startswith("["):
            return list(map(str, json.loads(text)))
        return _cells(text.splitlines(), known)
    except (ValueError, TypeError, RecursionError, csv.Error) as error:
        raise CambiumError(f"{path} is not a sequence of labels: {error}") from None


def _cells(lines: list[str], known: dict[str, int]) -> list[str]:
    lines = [line for line in lines if line.strip(f" {DELIMITERS}")]
    delimiter = max(DELIMITERS, key=lambda mark: sum(mark in line for line in lines[:100]))
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter)]
    rows = list(filter(any, rows))  # an empty row may be quoted
    for start, row in enumerate(rows[:HEADER_LINES], 1):
        for column, cell in enumerate(row):
            if plain(cell) in HEADINGS["label"] and names.key(cell) not in known:
                return ["".join(below[column : column + 1]) for below in rows[start:]]
    rows = [list(filter(None, row)) for row in rows]
    if len(rows) == 1:
        return rows[0] if len(rows[0]) > 1 else rows[0][0].split()
    if any(len(row) > 1 for row in rows):
        raise ValueError("it has several columns, and none is headed 'label'.")
    return [cell for row in rows for cell in row]
