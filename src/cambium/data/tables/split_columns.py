"""The columns that mark a table's test rows, such as `split`, `Usage` and `is_valid`."""

from collections.abc import Mapping
from typing import Any

from cambium.data import vocabulary
from cambium.data.layouts.base import Choices
from cambium.data.listing import Document
from cambium.data.read_options import flag
from cambium.data.splits import Split
from cambium.data.tables.table import FALSE, HEADINGS, TRUE, Table, plain
from cambium.errors import CambiumError, some

PARTITION_HEADINGS = (*HEADINGS["split"], "partition", "phase", "usage", "dataset", "datasplit")
NO_SPLIT = "none"
SPLIT_FILE_WORDS = vocabulary.word_set("split splits partition")
MOST_VALUES = 20  # a column with more different values is about something else


class UnclearSplitError(CambiumError):
    """A table marks test rows, but in a way that cannot be read."""


def flagged_split(heading: str) -> Split | None:
    """Return the split that a true cell means under a heading such as `is_valid`."""
    rest = set(vocabulary.other_words(heading)) - {"is", "in", "for", "use", "used"}
    return vocabulary.mentioned_split(heading) if rest <= vocabulary.CONTAINER_WORDS else None


def read_splits(
    table: Table, free: list[str], choices: Choices
) -> tuple[list[str], list[Split | None]]:
    """Return the columns that mark test rows, and the split of each row."""
    given = choices.given.split_column
    remembered = table.remembered(choices.remembered.split_column)
    marking = [column for column in free if _marks_splits(table, column)]
    if given is not None and given.lower() == NO_SPLIT and table.find(given) is None:
        return marking, [None] * len(table)
    if given is not None:
        chosen = [table.given("split_column", given)]
    elif remembered in marking:
        chosen = [remembered]
    elif (choices.remembered.split_column or "").lower() == NO_SPLIT:
        # Columns that plainly mark test rows count again; only doubtful ones stay ignored.
        chosen = [
            column
            for column in marking
            if plain(column) != "valid" and None not in _meanings(table, column).values()
        ]
    else:
        chosen = marking
    if not chosen:
        return marking, [None] * len(table)

    readings = [_splits_by(table, column) for column in chosen]
    for column, reading in zip(chosen, readings, strict=True):
        is_chosen = given is not None or column == remembered
        if plain(column) == "valid" and not is_chosen and reading.count("val") > len(reading) / 2:
            raise UnclearSplitError(
                f"In {table.name}, {column!r} may mark validation rows or sound ones. "
                f"To hold them out, give {flag('split_column', column)}. "
                f"To learn every row, give {flag('split_column', NO_SPLIT)}."
            )
    if all(table.is_boolean(column) for column in chosen):  # is_train beside is_test
        order = ["train", "val", "test"]
        return [*marking, *chosen], [
            max(row, key=order.index) for row in zip(*readings, strict=True)
        ]
    if len({tuple(split == "train" for split in reading) for reading in readings}) > 1:
        flags = some([flag("split_column", column) for column in chosen])
        raise UnclearSplitError(
            f"{table.name} marks test rows in several ways. Choose one: {flags}."
        )
    return [*marking, *chosen], list(readings[0])


def join_split_files(tables: Mapping[Document, Table]) -> None:
    """Copy the marks of a file of `id split` into each table that lists those ids with paths.

    CUB-200 and NABirds keep the two apart, in `train_test_split.txt` and `images.txt`.
    """
    indexes = [table for table in tables.values() if any(map(table.names_images, table.columns))]
    for document, table in tables.items():
        words = vocabulary.words(document.stem)
        if SPLIT_FILE_WORDS.isdisjoint(words) or len(table.columns) != 2 or table in indexes:
            continue
        id_column, split_column = table.columns
        marks = dict(
            zip(map(str, table.columns[id_column]), table.columns[split_column], strict=True)
        )
        heading = split_column if table.headed and flagged_split(split_column) else "split"
        if words == ("train", "test", "split") and not table.headed:
            heading = "is_training_image"  # as CUB-200's README calls it
        for index in indexes:
            _add_marks(index, heading, marks)


def _add_marks(index: Table, heading: str, marks: Mapping[str, Any]) -> None:
    """Add a column of marks to a table, if its rows begin with their ids."""
    first_column, cells = next(iter(index.columns.items()))
    is_unsplit = len(index.columns) == 1  # `1 cat/a.jpg` has been taken for a path with a space
    ids = [str(cell).partition(" ")[0] if is_unsplit else str(cell) for cell in cells]
    if marks.keys().isdisjoint(ids) or heading in index.columns:
        return
    if is_unsplit:
        index.columns[first_column] = [str(cell).partition(" ")[2] for cell in cells]
    index.columns[heading] = [marks.get(image_id, "") for image_id in ids]


def _marks_splits(table: Table, column: str) -> bool:
    """Tell whether a column seems to mark test rows, even if some of its cells are faulty."""
    heading = plain(column)
    values = table.distinct(column) - {""}
    if heading == "split" or len(values) > MOST_VALUES:
        return heading == "split" and bool(values)
    if flagged_split(column) and (table.is_boolean(column) or heading.startswith("is")):
        return bool(values)
    splits = set(map(_split_of_cell, values))
    if heading in PARTITION_HEADINGS:
        numbered = len(values) > 1 and all(map(str.isdecimal, values)) and heading != "dataset"
        return numbered or bool(splits - {None})
    has_both = "train" in splits and not splits.isdisjoint({"val", "test"})
    return has_both or (bool(splits) and None not in splits)


def _split_of_cell(cell: str) -> Split | None:
    rest = set(vocabulary.other_words(cell)) - {"public", "private"}
    return vocabulary.mentioned_split(cell) if rest <= vocabulary.CONTAINER_WORDS else None


def _meanings(table: Table, column: str) -> dict[str, Split | None]:
    """Return the split that each value of a column means."""
    values = table.distinct(column)
    marked = vocabulary.mentioned_split(column)
    if marked and not any(map(_split_of_cell, values)):
        unmarked: Split = "val" if marked == "train" else "train"
        meanings = {**dict.fromkeys(TRUE, marked), **dict.fromkeys(FALSE, unmarked)}
        return {value: meanings.get(value.lower()) for value in values}
    return {value: _split_of_cell(value) for value in values}


def _splits_by(table: Table, column: str) -> list[Split]:
    meanings = _meanings(table, column)
    expected = "true or false" if flagged_split(column) else "train, val or test"
    splits = []
    for row, cell in enumerate(table.columns[column]):
        split = meanings.get(cell) if isinstance(cell, str) else None
        if split is None:
            fault = "is empty" if cell == "" else f"is {expected}, not {cell!r}"
            raise UnclearSplitError(
                f"{table.place(row)}: the split {fault}. If the column {column!r} marks no test "
                f"rows, give {flag('split_column', NO_SPLIT)}."
            )
        splits.append(split)
    return splits
