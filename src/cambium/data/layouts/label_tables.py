"""Tables that label images: beside them in a folder, alone, or in a program's memory."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from cambium.data import names, vocabulary
from cambium.data.decoding import is_image_name
from cambium.data.layouts.base import Choices, Reading
from cambium.data.layouts.boxes import BoxedPhoto, LabelledBox, add_boxes
from cambium.data.listing import Folder
from cambium.data.names import distinct_class_names
from cambium.data.read_options import flag
from cambium.data.sources import Source
from cambium.data.splits import HELD_OUT, Split
from cambium.data.tables.columns import (
    BOX_HEADINGS,
    NO_SPLIT,
    Columns,
    choose_columns,
    choose_path_column,
    unclear_labels,
)
from cambium.data.tables.labels import row_labels
from cambium.data.tables.locating import URL, Locator
from cambium.data.tables.table import HEADINGS, DataTable
from cambium.errors import CambiumError

TABLE_OPTIONS = ("path_column", "label_column", "split_column")


@dataclass(eq=False)
class Sheet:
    """A table whose rows are images."""

    table: DataTable
    columns: Columns
    start: Folder
    """Where its relative paths begin."""
    locator: Locator
    split: Split | None
    """The split that its name or place gives to rows that have none of their own."""
    choices: Choices

    @cached_property
    def images(self) -> list[str | Source]:
        """Each row's image or its path. A missing file keeps its path, to be reported later."""
        images: list[str | Source] = []
        searched: dict[str, str] = {}
        place = self.table.place
        for row, cell in enumerate(self.table.columns[self.columns.path]):
            if isinstance(cell, Source):
                images.append(cell)
                continue
            if cell == "" or not isinstance(cell, str):
                fault = "empty" if cell == "" else "not text"
                raise CambiumError(f"{place(row)}: the path is {fault}.")
            if "\n" in cell:
                raise CambiumError(f"{place(row)}: a quote above it is not closed.")
            written = self.locator.as_written(cell, self.start)
            path = self.locator.find(cell, self.start, self.columns.splits[row] or self.split)
            if path and path != written and searched.setdefault(path, cell) != cell:
                raise CambiumError(
                    f"{place(row)}: both {searched[path]!r} and {cell!r} would be {path}. "
                    "Write the paths as they are on this machine."
                )
            images.append(path or written)
        return images

    @cached_property
    def paths(self) -> list[str]:
        """Each row's normalised path, which is empty if the table holds the image itself."""
        return [os.path.normpath(each) if isinstance(each, str) else "" for each in self.images]

    @cached_property
    def splits(self) -> list[Split | None]:
        """Each row's split: by its cell, by the table's name, or by its image's folder."""
        learns_all = (self.choices.given.split_column or "").lower() == NO_SPLIT
        if self.split or any(self.columns.splits) or learns_all:
            return [split or self.split for split in self.columns.splits]
        by_folder = [
            self.locator.split_of(os.path.dirname(image)) if isinstance(image, str) else None
            for image in self.images
        ]
        labels = (
            self.table.distinct(self.columns.label) if self.columns.label else self.columns.one_hot
        )
        is_class = any(vocabulary.named_split(label) in HELD_OUT for label in labels)
        has_training = "train" in by_folder or None in by_folder
        return by_folder if has_training and not is_class else self.columns.splits


def as_sheet(
    table: DataTable, start: Folder, locator: Locator, choices: Choices, split: Split | None = None
) -> Sheet | None:
    """Interpret a table, or return None if no column leads to an image."""
    path = choose_path_column(table, choices, lambda cell: bool(locator.find(cell, start, split)))
    if path is None:
        return None
    return Sheet(table, choose_columns(table, path, choices), start, locator, split, choices)


def require_sheet(
    table: DataTable, start: Folder, locator: Locator, choices: Choices, split: Split | None = None
) -> Sheet:
    """Interpret a table that the user gave, even if its files are missing."""
    if not len(table):
        raise CambiumError(f"{table.name} lists no training images.")
    if sheet := as_sheet(table, start, locator, choices, split):
        return sheet
    for column in [*table.headed_as(HEADINGS["path"]), *table.columns]:
        cells = [cell for cell in table.sample(column) if isinstance(cell, str)]
        if cells and URL.match(cells[0]):
            raise CambiumError(
                f"{table.name} gives addresses such as {cells[0]}, which Cambium does not fetch. "
                f"Download the images into {start.path or 'the current folder'}."
            )
        if any(map(is_image_name, cells)):
            columns = choose_columns(table, column, choices)
            return Sheet(table, columns, start, locator, split, choices)
    if locator.searched is None:
        raise CambiumError(
            f"No column of {table.name} holds images or their paths. Its columns are "
            f"{table.listed_headings()}. Add one with each image's whole path."
        )
    raise CambiumError(
        f"{table.name} needs a header row with the columns 'path' and 'label'. None of its columns "
        f"({table.listed_headings()}) leads to an image below {locator.searched}. Put the "
        f"images there, or name their column by {flag('path_column')}."
    )


def read_sheets(
    sheets: Sequence[Sheet], layout: str, held_out: Mapping[str, Split] | None = None
) -> Reading:
    """Join the rows of one dataset's tables. `held_out` has the marks of other tables."""
    reading = Reading(layout, TABLE_OPTIONS)
    testing = [sheet for sheet in sheets if sheet.split in HELD_OUT]
    training = [sheet for sheet in sheets if sheet not in testing]
    headings = {sheet.columns.label for sheet in training}
    marks = {**(held_out or {}), **held_out_paths(testing)}
    for sheet in list(testing) if training else ():
        # Kaggle's `test.csv` lacks the labels, so its other columns must not pass for them.
        if not sheet.columns.is_certain and sheet.columns.label not in headings - {None}:
            reading.leave_out(len(sheet.table), "test row", "without labels")
            testing.remove(sheet)

    labelled_by: dict[str, tuple[str, Sheet]] = {}
    unlabelled = 0
    for sheet in [*testing, *training]:
        if not sheet.columns.has_labels:
            raise unclear_labels(sheet.table, sheet.columns)
        labels = _labels(sheet)
        unlabelled += labels.count("")
        splits = [split or "train" for split in sheet.splits]
        if marks and sheet in training:
            splits = [marks.get(*row) for row in zip(sheet.paths, splits, strict=True)]
        if _has_boxes(sheet):
            add_boxes(reading, _photos(sheet, labels, splits))
            continue
        for image, label, split in zip(sheet.images, labels, splits, strict=True):
            if not label:
                continue
            if isinstance(image, Source):
                reading.add(split, image, label)
            elif len(sheets) == 1 or _is_new(labelled_by, image, label, sheet):
                reading.add(split, sheet.start.storage.source(image), label)
        if class_names := sheet.table.class_names.get(sheet.columns.label or ""):
            reading.class_order = distinct_class_names(class_names)
    reading.leave_out(unlabelled, "row", "without a label")
    if len(headings) == 1 and training[0].table.headed:
        (heading,) = headings
        reading.layout += (
            f", labelled by {heading!r}" if heading else ", with a column for each class"
        )
    return reading


def held_out_paths(sheets: Iterable[Sheet]) -> dict[str, Split]:
    """Return the paths that tables mark as validation or test data."""
    return {
        path: split
        for sheet in sheets
        if not {sheet.split, *sheet.columns.splits}.isdisjoint(HELD_OUT)
        for path, split in zip(sheet.paths, sheet.splits, strict=True)
        if path and split in HELD_OUT
    }


def _is_new(labelled_by: dict[str, tuple[str, Sheet]], path: str, label: str, sheet: Sheet) -> bool:
    """Tell whether no other table has listed an image. Refuse tables that contradict each other."""
    earlier_label, earlier = labelled_by.setdefault(os.path.normpath(path), (label, sheet))
    if earlier is not sheet and names.key(earlier_label) != names.key(label):
        raise CambiumError(
            f"{path} is {earlier_label!r} in {earlier.table.name} and {label!r} in "
            f"{sheet.table.name}. Give the table that is right, instead of the folder."
        )
    return earlier is sheet


def _labels(sheet: Sheet) -> list[str]:
    """Read the labels. Only test rows and exports that list unlabelled images may lack one."""
    table, columns = sheet.table, sheet.columns
    labels = row_labels(table, columns, sheet.choices)
    may_lack = (
        table.is_from_label_studio or table.is_from_roboflow or columns.label in table.class_names
    )
    for row, label in enumerate(labels):
        if "\n" in label and table.lines:
            raise CambiumError(f"{table.place(row)}: a quote above it is not closed.")
        if not label and not may_lack and sheet.splits[row] not in HELD_OUT:
            fault = "the label is empty"
            if columns.one_hot:  # the rows without a mark may be a class of their own
                fault = f"no class is marked. To learn one column, give {flag('label_column')}"
            raise CambiumError(f"{table.place(row)}: {fault}.")
    if table.is_from_label_studio:
        first: dict[str | Source, str] = {}
        for row, (image, label) in enumerate(zip(sheet.images, labels, strict=True)):
            if label and first.setdefault(image, label) != label:
                raise CambiumError(
                    f"{table.place(row)}: annotators gave {image} several labels, "
                    f"{first[image]!r} and {label!r}. Settle on one, and export again."
                )
    return labels


def _has_boxes(sheet: Sheet) -> bool:
    """Tell whether a table has the corners of boxes. Refuse boxes whose numbers are ambiguous."""
    table = sheet.table
    if table.holds_images(sheet.columns.path):
        return False
    if len(table.headed_as(BOX_HEADINGS)) == len(BOX_HEADINGS):
        return True
    has_box_column = table.headed_as(["bbox", "box", "x1", "x", "xcenter"])
    if has_box_column and len(set(sheet.images)) < len(table):
        raise CambiumError(
            f"{table.name} seems to have a box in each row. Give their corners in the columns "
            f"{', '.join(BOX_HEADINGS)}, or export them as COCO or YOLO."
        )
    return False


def _photos(sheet: Sheet, labels: list[str], splits: list[Split]) -> list[BoxedPhoto]:
    """Gather the boxes of a table that has their corners, by photo."""
    table = sheet.table
    headings = table.headed_as(BOX_HEADINGS)
    boxes = {}
    for row, label in enumerate(labels):
        if not label:
            continue
        try:
            left, top, right, bottom = (float(table.columns[each][row]) for each in headings)
        except (TypeError, ValueError):
            raise CambiumError(f"{table.place(row)}: the box's corners are not numbers.") from None
        boxes[row] = LabelledBox(label, left, top, right, bottom)
    relative = all(box.right <= 1.01 and box.bottom <= 1.01 for box in boxes.values())
    by_photo = defaultdict(list)
    for row, box in boxes.items():
        by_photo[splits[row], str(sheet.images[row])].append(box._replace(relative=relative))
    source = sheet.start.storage.source
    return [BoxedPhoto(split, source(path), each) for (split, path), each in by_photo.items()]
