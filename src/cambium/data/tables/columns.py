"""Which columns of a table hold the images, the splits and the labels."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from cambium.data import vocabulary
from cambium.data.decoding import is_image_name
from cambium.data.layouts.base import Choices
from cambium.data.read_options import flag
from cambium.data.splits import Split
from cambium.data.tables.table import HEADINGS, ID_HEADINGS, Table, plain
from cambium.errors import CambiumError, counted, some

BOX_HEADINGS = ("xmin", "ymin", "xmax", "ymax")
PARTITION_HEADINGS = (*HEADINGS["split"], "partition", "phase", "usage", "dataset", "datasplit")
TRUE = vocabulary.word_set("true yes y t x 1 1.0")
FALSE = vocabulary.word_set("false no n f 0 0.0") | {""}
# Columns that describe a photo or its annotation, and are only labels if a user says so.
DESCRIPTIVE_HEADINGS = frozenset(
    {*HEADINGS["path"], *ID_HEADINGS, *BOX_HEADINGS} - {"name"}
) | vocabulary.word_set(
    "index no nr number row width height size date time timestamp datetime source license licence "
    "author photographer camera note notes comment comments text caption captions prompt "
    "description annotator annotationid createdat updatedat leadtime agreement fold kfold md5 "
    "patientid subjectid userid hash confidence score weight imagefilepath indexlevel0"
)
NO_SPLIT = "none"


class UnclearSplitError(CambiumError):
    """A table marks test rows, but in a way that cannot be read."""


@dataclass(frozen=True)
class Columns:
    path: str
    splits: list[Split | None]
    """The split that the table gives each row."""
    label: str | None = None
    one_hot: tuple[str, ...] = ()
    """Columns named after classes, which mark each row's class with a 1."""
    candidates: tuple[str, ...] = ()
    """The columns that could hold the labels."""
    is_certain: bool = False
    """Whether a heading or the user, and not a lack of others, chose the labels."""

    @property
    def has_labels(self) -> bool:
        return self.label is not None or bool(self.one_hot)


def choose_path_column(table: Table, choices: Choices, exists: Callable[[str], bool]) -> str | None:
    """Return the column that names or holds the images. `exists` looks for a cell's image."""
    if choices.given.path_column is not None:
        return _given(table, "path_column", choices.given.path_column)

    def has_images(column: str) -> bool:
        cells = table.sample(column)
        return table.holds_images(column) or any(isinstance(c, str) and exists(c) for c in cells)

    remembered = _remembered(table, choices.remembered.path_column)
    embedded = [column for column in table.columns if table.holds_images(column)]
    headed = table.headed_as([*HEADINGS["path"], *ID_HEADINGS])
    named = [column for column in table.columns if table.names_images(column)]
    preferred = [
        *([remembered] if remembered else []),
        *(column for column in headed if column in embedded),
        *(column for column in headed if column in named and not embedded),
    ]
    if column := next(filter(has_images, preferred), None):
        return column
    unknown = embedded or list(filter(has_images, named))
    if len(unknown) > 1:
        flags = some([flag("path_column", column) for column in unknown])
        raise CambiumError(f"{table.name} has several columns of images. Choose one: {flags}.")
    # Ids without a known heading come first in a row. A column of labels repeats itself.
    first = [
        column for column in list(table.columns)[:1] if len(table.distinct(column)) == len(table)
    ]
    return next(filter(has_images, [*unknown, *headed, *first]), None)


def choose_columns(table: Table, path: str, choices: Choices) -> Columns:
    if choices.given.label_column is not None:
        label: str | None = _given(table, "label_column", choices.given.label_column)
    else:
        label = _remembered(table, choices.remembered.label_column)
        if label == path or (label and not table.headed and len(table.columns) < 3):
            label = None
    headed = [column for column in table.headed_as(HEADINGS["label"]) if column != path]
    if label is None and headed:
        label = headed[0]
    elif label is None and table.find("annotation_id") and table.find("choice"):
        label = table.find("choice")  # the name in Label Studio's template
    elif label is None and len(table.class_names) == 1:
        (label,) = table.class_names

    free = [column for column in table.columns if column not in (path, label)]
    one_hot = _one_hot_columns(table, free) if label is None else ()
    split_columns, splits = _splits(table, [each for each in free if each not in one_hot], choices)
    if label is not None:
        return Columns(path, splits, label, candidates=(label,), is_certain=True)
    candidates = tuple(
        column
        for column in free
        if column not in (*split_columns, *one_hot) and _may_hold_labels(table, column)
    )
    if one_hot and (not candidates or _marks_one_each(table, one_hot)):
        return Columns(path, splits, one_hot=one_hot, is_certain=True)
    if len(candidates) == 1 and not one_hot:
        # A list has only paths and labels, and Label Studio's other columns are all known.
        is_certain = not table.headed or table.find("annotation_id") is not None
        return Columns(path, splits, candidates[0], candidates=candidates, is_certain=is_certain)
    return Columns(path, splits, candidates=(*candidates, *one_hot))


def unclear_labels(table: Table, columns: Columns) -> CambiumError:
    """Return the refusal of a table whose labels could be in several columns, or in none."""
    if not columns.candidates:
        return CambiumError(
            f"{table.name} has no column 'label'. Its columns are {_listed(table)}. "
            f"Name the one with the classes by {flag('label_column')}."
        )
    lines = []
    for column in columns.candidates[:12]:
        values = sorted(table.distinct(column) - {""})
        shown = some([value[:30] for value in values], 4)
        lines.append(f"  {flag('label_column', column)}: {counted(len(values), 'class')}, {shown}")
    readings = "\n".join(lines)
    return CambiumError(
        f"{table.name} has several columns that could name the classes. Choose one:\n{readings}"
    )


def _listed(table: Table) -> str:
    return some(list(map(repr, table.columns)), 20)


def _given(table: Table, option: str, heading: str) -> str:
    column = table.find(heading)
    if column is None:
        numbered = "" if table.headed else "It has no header. "
        raise CambiumError(
            f"{table.name} has no column {heading!r} for {flag(option)}. "
            f"{numbered}Its columns are {_listed(table)}."
        )
    return column


def _remembered(table: Table, heading: str | None) -> str | None:
    column = None if heading is None else table.find(heading)
    return column if column and table.sample(column) else None


def _is_descriptive(column: str) -> bool:
    return (
        plain(column) in DESCRIPTIVE_HEADINGS
        or plain(column).startswith("unnamed")
        or not plain(column)
    )


def _may_hold_labels(table: Table, column: str) -> bool:
    """Rule out descriptions, measurements, empty columns, and those that count the rows."""
    if column in table.class_names:
        return True
    cells = table.sample(column)
    if (
        _is_descriptive(column)
        or table.holds_images(column)
        or all(c == "" for c in table.columns[column])
    ):
        return False
    texts = [cell for cell in cells if isinstance(cell, str)]
    if any(is_image_name(text) or re.fullmatch(r"-?\d*\.\d*[1-9]0*", text) for text in texts):
        return False
    if any(isinstance(cell, dict) and "choices" not in cell for cell in cells):
        return False
    is_last = column == list(table.columns)[-1]
    return (
        len(table.distinct(column)) < len(table)
        or len(table) < 20
        or (is_last and len(table.columns) == 2)
    )


def _is_boolean(table: Table, column: str) -> bool:
    values = {value.lower() for value in table.distinct(column)}
    return values <= TRUE | FALSE and bool(values - {""})


def _marks_one_each(table: Table, columns: tuple[str, ...]) -> bool:
    rows = zip(*(table.columns[column] for column in columns), strict=True)
    return all(sum(str(cell).lower() in TRUE for cell in row) == 1 for row in rows)


def _one_hot_columns(table: Table, free: list[str]) -> tuple[str, ...]:
    if os.path.basename(table.name).lower() == "_classes.csv":  # Roboflow's
        return tuple(column for column in free if not plain(column).startswith("unnamed"))
    if not table.headed or table.class_names or table.find("annotation_id"):
        return ()
    boolean = tuple(
        column
        for column in free
        if _is_boolean(table, column) and not plain(column).startswith("unnamed")
    )
    classes = tuple(column for column in boolean if not _flagged_split(column))
    # A column called `train` is a class if the rows that it marks have no other.
    with_bare = tuple(
        each for each in boolean if each in classes or len(vocabulary.words(each)) == 1
    )
    if classes and with_bare != classes:
        rows = zip(*(table.columns[column] for column in with_bare), strict=True)
        if all(sum(str(cell).lower() in TRUE for cell in row) <= 1 for row in rows):
            classes = with_bare
    if len(classes) > 1 and not _marks_one_each(table, classes):
        classes = tuple(
            column for column in classes if plain(column) not in ("fold", "kfold", "id", "index")
        )
    return classes if len(classes) > 1 else ()


def _flagged_split(heading: str) -> Split | None:
    """Return the split that a true cell means under a heading such as `is_valid`."""
    rest = set(vocabulary.other_words(heading)) - {"is", "in", "for", "use", "used"}
    return vocabulary.mentioned_split(heading) if rest <= vocabulary.CONTAINER_WORDS else None


def _splits(
    table: Table, free: list[str], choices: Choices
) -> tuple[list[str], list[Split | None]]:
    """Return the columns that mark test rows, and the split of each row."""
    given = choices.given.split_column
    remembered = _remembered(table, choices.remembered.split_column)
    marking = [column for column in free if _marks_splits(table, column)]
    if given is not None and given.lower() == NO_SPLIT and table.find(given) is None:
        return marking, [None] * len(table)
    if given is not None:
        chosen = [_given(table, "split_column", given)]
    elif remembered in marking:
        chosen = [remembered]
    elif (choices.remembered.split_column or "").lower() == NO_SPLIT:
        chosen = [column for column in marking if None not in _meanings(table, column).values()]
    else:
        chosen = marking
    if not chosen:
        return marking, [None] * len(table)

    readings = [_splits_by(table, column) for column in chosen]
    if all(_is_boolean(table, column) for column in chosen):  # is_train beside is_test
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
    heading = plain(column)
    if _flagged_split(column) and _is_boolean(table, column):
        return True
    if heading in PARTITION_HEADINGS:
        values = table.distinct(column) - {""}
        numbered = len(values) > 1 and all(map(str.isdecimal, values)) and heading != "dataset"
        return (heading == "split" and bool(values)) or numbered or any(map(_split_of_cell, values))
    sample = table.sample(column)
    if not sample or not all(isinstance(cell, str) and _split_of_cell(cell) for cell in sample):
        return False
    return None not in set(map(_split_of_cell, table.distinct(column) - {""}))


def _split_of_cell(cell: str) -> Split | None:
    rest = set(vocabulary.other_words(cell)) - {"public", "private"}
    return vocabulary.mentioned_split(cell) if rest <= vocabulary.CONTAINER_WORDS else None


def _meanings(table: Table, column: str) -> dict[str, Split | None]:
    """Return the split that each value of a column means."""
    values = table.distinct(column)
    marked = vocabulary.mentioned_split(column)
    if marked and _is_boolean(table, column):
        unmarked: Split = "val" if marked == "train" else "train"
        return {value: marked if value.lower() in TRUE else unmarked for value in values}
    return {value: _split_of_cell(value) for value in values}


def _splits_by(table: Table, column: str) -> list[Split]:
    meanings = _meanings(table, column)
    splits = []
    for row, cell in enumerate(table.columns[column]):
        split = meanings.get(cell) if isinstance(cell, str) else None
        if split is None:
            fault = "is empty" if cell == "" else f"is train, val or test, not {cell!r}"
            raise UnclearSplitError(
                f"{table.place(row)}: the split {fault}. If the column {column!r} marks no test "
                f"rows, give {flag('split_column', NO_SPLIT)}."
            )
        splits.append(split)
    return splits
