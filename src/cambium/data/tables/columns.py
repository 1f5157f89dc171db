"""Which columns of a table hold the images, the labels and the splits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cambium.data import vocabulary
from cambium.data.decoding import is_image_name
from cambium.data.layouts.base import Choices
from cambium.data.listing import Document
from cambium.data.read_options import flag
from cambium.data.splits import HELD_OUT, Split
from cambium.data.tables.table import FALSE, FRACTION, HEADINGS, ID_HEADINGS, TRUE, DataTable, plain
from cambium.errors import CambiumError, counted, some

BOX_HEADINGS = ("xmin", "ymin", "xmax", "ymax")
# Columns that describe a photo or its annotation, and are only labels if a user says so.
DESCRIPTIVE_HEADINGS = frozenset(
    {*HEADINGS["path"], *ID_HEADINGS, *BOX_HEADINGS} - {"name"}
) | vocabulary.word_set(
    "index no nr number row width height size date time timestamp datetime source license licence "
    "author photographer camera note notes comment comments text caption captions prompt "
    "description annotator annotationid createdat updatedat leadtime agreement fold kfold md5 "
    "patientid subjectid userid hash confidence score weight imagefilepath indexlevel0"
)

PARTITION_HEADINGS = (*HEADINGS["split"], "partition", "phase", "usage", "dataset", "datasplit")
COUNTING_HEADINGS = ("fold", "kfold", "id", "index")  # 0 and 1 under these are no marks
NO_SPLIT = "none"
SPLIT_FILE_WORDS = vocabulary.word_set("split splits partition")
MOST_VALUES = 20  # a column with more different values is about something else


@dataclass(frozen=True)
class Columns:
    """What a table's columns mean."""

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


def choose_path_column(
    table: DataTable, choices: Choices, exists: Callable[[str], bool]
) -> str | None:
    """Return the column that names or holds the images. `exists` looks for a cell's image."""
    if choices.given.path_column is not None:
        return table.given("path_column", choices.given.path_column)

    def has_images(column: str) -> bool:
        cells = table.sample(column)
        return table.holds_images(column) or any(isinstance(c, str) and exists(c) for c in cells)

    remembered = table.remembered(choices.remembered.path_column)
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


def choose_columns(table: DataTable, path: str, choices: Choices) -> Columns:
    """Find the labels and the splits in the columns beside `path`."""
    if choices.given.label_column is not None:
        label: str | None = table.given("label_column", choices.given.label_column)
    else:
        label = table.remembered(choices.remembered.label_column)
        if label == path or (label and not table.headed and len(table.columns) < 3):
            label = None
    headed = [column for column in table.headed_as(HEADINGS["label"]) if column != path]
    if label is None and headed:
        label = headed[0]
    elif label is None and table.is_from_label_studio and table.find("choice"):
        label = table.find("choice")  # the name in Label Studio's template
    elif label is None and len(table.class_names) == 1:
        (label,) = table.class_names

    free = [column for column in table.columns if column not in (path, label)]
    one_hot = _one_hot_columns(table, free) if label is None else ()
    split_columns, splits = _read_splits(
        table, [each for each in free if each not in one_hot], choices
    )
    if label is not None:
        return Columns(path, splits, label, candidates=(label,), is_certain=True)
    candidates = tuple(
        column
        for column in free
        if column not in (*split_columns, *one_hot) and _may_hold_labels(table, column)
    )
    if one_hot and (not candidates or _marks_per_row(table, one_hot) <= {1}):
        return Columns(path, splits, one_hot=one_hot, is_certain=True)
    if len(candidates) == 1 and not one_hot:
        # A list has only paths and labels, and Label Studio's other columns are all known.
        is_certain = not table.headed or table.is_from_label_studio
        return Columns(path, splits, candidates[0], candidates=candidates, is_certain=is_certain)
    return Columns(path, splits, candidates=(*candidates, *one_hot))


def unclear_labels(table: DataTable, columns: Columns) -> CambiumError:
    """Return the refusal of a table whose labels could be in several columns, or in none."""
    if not columns.candidates:
        return CambiumError(
            f"{table.name} has no column 'label'. Its columns are {table.listed_headings()}. "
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


def _may_hold_labels(table: DataTable, column: str) -> bool:
    """Rule out descriptions, measurements, empty columns, and those that count the rows."""
    if column in table.class_names:
        return True
    heading = plain(column)
    if not heading or heading in DESCRIPTIVE_HEADINGS or heading.startswith("unnamed"):
        return False
    if table.holds_images(column) or all(cell == "" for cell in table.columns[column]):
        return False
    for cell in table.sample(column):
        if isinstance(cell, str) and (is_image_name(cell) or FRACTION.fullmatch(cell)):
            return False
        if isinstance(cell, dict) and "choices" not in cell:
            return False
    is_second_of_two = list(table.columns)[1:] == [column]
    return len(table.distinct(column)) < len(table) or len(table) < 20 or is_second_of_two


def _marks_per_row(table: DataTable, columns: tuple[str, ...]) -> set[int]:
    """Return how many of these columns are true in a row, for all rows."""
    rows = zip(*(table.columns[column] for column in columns), strict=True)
    return {sum(str(cell).lower() in TRUE for cell in row) for row in rows}


def _one_hot_columns(table: DataTable, free: list[str]) -> tuple[str, ...]:
    """Return the columns that are named after classes, and mark each row's class as true."""
    named = tuple(column for column in free if not plain(column).startswith("unnamed"))
    if table.is_from_roboflow:
        return named
    if not table.headed or table.class_names or table.is_from_label_studio:
        return ()
    boolean = tuple(filter(table.is_boolean, named))
    classes = tuple(column for column in boolean if not _flagged_split(column))
    # A column called `train` is a class if the rows that it marks have no other.
    with_bare = tuple(
        each for each in boolean if each in classes or len(vocabulary.words(each)) == 1
    )
    if classes and with_bare != classes and _marks_per_row(table, with_bare) <= {0, 1}:
        classes = with_bare
    if len(classes) > 1 and _marks_per_row(table, classes) != {1}:
        classes = tuple(each for each in classes if plain(each) not in COUNTING_HEADINGS)
    return classes if len(classes) > 1 else ()


class UnclearSplitError(CambiumError):
    """A table marks test rows, but in a way that cannot be read."""


def _flagged_split(heading: str) -> Split | None:
    """Return the split that a true cell means under a heading such as `is_valid`."""
    rest = set(vocabulary.other_words(heading)) - {"is", "in", "for", "use", "used"}
    return vocabulary.mentioned_split(heading) if rest <= vocabulary.CONTAINER_WORDS else None


def _read_splits(
    table: DataTable, free: list[str], choices: Choices
) -> tuple[list[str], list[Split | None]]:
    """Return the columns that mark test rows, and the split of each row."""
    marking = [column for column in free if _marks_splits(table, column)]
    chosen = _choose_split_columns(table, marking, choices)
    if not chosen:
        return marking, [None] * len(table)
    readings = [_splits_by(table, column) for column in chosen]
    if all(table.is_boolean(column) for column in chosen):  # is_train beside is_test
        order = ["train", "val", "test"]
        splits = [max(row, key=order.index) for row in zip(*readings, strict=True)]
        return [*marking, *chosen], splits
    if len({tuple(split == "train" for split in reading) for reading in readings}) > 1:
        flags = some([flag("split_column", column) for column in chosen])
        raise UnclearSplitError(
            f"{table.name} marks test rows in several ways. Choose one: {flags}."
        )
    return [*marking, *chosen], list(readings[0])


def _choose_split_columns(table: DataTable, marking: list[str], choices: Choices) -> list[str]:
    """Return the columns to follow, of those that seem to mark test rows."""
    if (given := choices.given.split_column) is not None:
        if given.lower() == NO_SPLIT and table.find(given) is None:
            return []
        return [table.given("split_column", given)]
    remembered = table.remembered(choices.remembered.split_column)
    if remembered in marking:
        return [remembered]
    if (choices.remembered.split_column or "").lower() == NO_SPLIT:
        # Columns that plainly mark test rows count again; only doubtful ones stay ignored.
        return [
            column
            for column in marking
            if plain(column) != "valid" and None not in _meanings(table, column).values()
        ]
    for column in marking:
        if plain(column) == "valid" and _splits_by(table, column).count("val") > len(table) / 2:
            raise UnclearSplitError(
                f"In {table.name}, {column!r} may mark validation rows or sound ones. "
                f"To hold them out, give {flag('split_column', column)}. "
                f"To learn every row, give {flag('split_column', NO_SPLIT)}."
            )
    return marking


def join_split_files(tables: Mapping[Document, DataTable]) -> None:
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
        heading = split_column if table.headed and _flagged_split(split_column) else "split"
        if words == ("train", "test", "split") and not table.headed:
            heading = "is_training_image"  # as CUB-200's README calls it
        for index in indexes:
            _add_marks(index, heading, marks)


def _add_marks(index: DataTable, heading: str, marks: Mapping[str, Any]) -> None:
    """Add a column of marks to a table, if its rows begin with their ids."""
    first_column, cells = next(iter(index.columns.items()))
    is_unsplit = len(index.columns) == 1  # `1 cat/a.jpg` has been taken for a path with a space
    ids = [str(cell).partition(" ")[0] if is_unsplit else str(cell) for cell in cells]
    if marks.keys().isdisjoint(ids) or heading in index.columns:
        return
    if is_unsplit:
        index.columns[first_column] = [str(cell).partition(" ")[2] for cell in cells]
    index.columns[heading] = [marks.get(image_id, "") for image_id in ids]


def _marks_splits(table: DataTable, column: str) -> bool:
    """Tell whether a column seems to mark test rows, even if some of its cells are faulty."""
    heading = plain(column)
    values = table.distinct(column) - {""}
    if heading == "split" or len(values) > MOST_VALUES:
        return heading == "split" and bool(values)
    if _flagged_split(column) and (table.is_boolean(column) or heading.startswith("is")):
        return bool(values)
    splits = set(map(_split_of_cell, values))
    if heading in PARTITION_HEADINGS:
        numbered = len(values) > 1 and all(map(str.isdecimal, values)) and heading != "dataset"
        return numbered or bool(splits - {None})
    has_both = "train" in splits and not splits.isdisjoint(HELD_OUT)
    return has_both or (bool(splits) and None not in splits)


def _split_of_cell(cell: str) -> Split | None:
    """Return the split that a cell such as `val` or `PublicTest` names."""
    rest = set(vocabulary.other_words(cell)) - {"public", "private"}
    return vocabulary.mentioned_split(cell) if rest <= vocabulary.CONTAINER_WORDS else None


def _meanings(table: DataTable, column: str) -> dict[str, Split | None]:
    """Return the split that each value of a column means."""
    values = table.distinct(column)
    marked = vocabulary.mentioned_split(column)
    if marked and not any(map(_split_of_cell, values)):
        unmarked: Split = "val" if marked == "train" else "train"
        meanings = {**dict.fromkeys(TRUE, marked), **dict.fromkeys(FALSE, unmarked)}
        return {value: meanings.get(value.lower()) for value in values}
    return {value: _split_of_cell(value) for value in values}


def _splits_by(table: DataTable, column: str) -> list[Split]:
    """Return the split of each row by one column, or refuse a cell that names none."""
    meanings = _meanings(table, column)
    expected = "true or false" if _flagged_split(column) else "train, val or test"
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
