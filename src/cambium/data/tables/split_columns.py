"""The columns that mark a table's test rows, such as `split`, `Usage` and `is_valid`."""

from cambium.data import vocabulary
from cambium.data.layouts.base import Choices
from cambium.data.read_options import flag
from cambium.data.splits import Split
from cambium.data.tables.table import FALSE, HEADINGS, TRUE, Table, plain
from cambium.errors import CambiumError, some

PARTITION_HEADINGS = (*HEADINGS["split"], "partition", "phase", "usage", "dataset", "datasplit")
NO_SPLIT = "none"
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
