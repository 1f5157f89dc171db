"""Which columns of a table hold the images and the labels."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from cambium.data import vocabulary
from cambium.data.decoding import is_image_name
from cambium.data.layouts.base import Choices
from cambium.data.read_options import flag
from cambium.data.splits import Split
from cambium.data.tables.split_columns import flagged_split, read_splits
from cambium.data.tables.table import HEADINGS, ID_HEADINGS, TRUE, Table, plain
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


def choose_columns(table: Table, path: str, choices: Choices) -> Columns:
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
    split_columns, splits = read_splits(
        table, [each for each in free if each not in one_hot], choices
    )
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
        is_certain = not table.headed or table.is_from_label_studio
        return Columns(path, splits, candidates[0], candidates=candidates, is_certain=is_certain)
    return Columns(path, splits, candidates=(*candidates, *one_hot))


def unclear_labels(table: Table, columns: Columns) -> CambiumError:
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


def _marks_one_each(table: Table, columns: tuple[str, ...]) -> bool:
    rows = zip(*(table.columns[column] for column in columns), strict=True)
    return all(sum(str(cell).lower() in TRUE for cell in row) == 1 for row in rows)


def _one_hot_columns(table: Table, free: list[str]) -> tuple[str, ...]:
    if table.is_from_roboflow:
        return tuple(column for column in free if not plain(column).startswith("unnamed"))
    if not table.headed or table.class_names or table.is_from_label_studio:
        return ()
    boolean = tuple(
        column
        for column in free
        if table.is_boolean(column) and not plain(column).startswith("unnamed")
    )
    classes = tuple(column for column in boolean if not flagged_split(column))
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
