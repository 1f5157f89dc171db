"""Finding the tables in a folder, and deciding between them and the folders' own names."""

import os
from collections.abc import Sequence

from cambium.data import names, vocabulary
from cambium.data.layouts.base import Choices, Reading
from cambium.data.layouts.class_folders import name_at, read_class_folders
from cambium.data.layouts.label_tables import (
    OPTIONS,
    Sheet,
    as_sheet,
    held_out_paths,
    read_sheets,
    require_sheet,
)
from cambium.data.layouts.tree import SHARD_SUFFIXES, Tree, is_named_as_labels
from cambium.data.listing import Document, Folder
from cambium.data.read_options import flag
from cambium.data.sources import Source
from cambium.data.spool import Spool
from cambium.data.tables import records
from cambium.data.tables.columns import UnclearSplitError
from cambium.data.tables.frames import read_shard
from cambium.data.tables.labels import read_labels
from cambium.data.tables.locating import Locator
from cambium.data.tables.table import Table
from cambium.data.tables.text import read_text_table
from cambium.errors import CambiumError, some

SPREADSHEET_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*SPREADSHEET_SUFFIXES, ".txt", ".list", ".lst", *records.SUFFIXES, ".parquet")
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".mat", ".xml")
ANNOTATION_FOLDERS = vocabulary.word_set("annotations labels meta metadata lists splits")
# Kaggle's example of an answer lists the test images with made-up labels.
NOT_LABELS = vocabulary.word_set("submission submissions predictions readme license licence")


def load_table(document: Document, spool: Spool | None = None) -> Table:
    if document.suffix in SHARD_SUFFIXES:
        return read_shard(document, spool or Spool())
    if document.suffix in records.SUFFIXES:
        return records.read_json_table(document)
    if document.suffix in UNSUPPORTED_SUFFIXES:
        raise CambiumError(
            f"{document} is in an unsupported format ({document.suffix}). Save its paths and "
            "labels as a CSV file."
        )
    return read_text_table(document)


def images_folder(document: Document) -> Folder:
    """Return where a lone document's images are: in its folder, or beside one of annotations."""
    folder = document.folder
    is_apart = folder.name.lower() in ANNOTATION_FOLDERS and not folder.images
    return folder.parent() if is_apart else folder


def locator_for(document: Document) -> Locator:
    folder = images_folder(document)
    return Locator(
        folder,
        lambda path: vocabulary.split_of_path(os.path.relpath(path, folder.path).split(os.sep)),
    )


def read_table_file(document: Document, choices: Choices) -> Reading:
    """Read the one table that a user gave. Its name does not make it test data."""
    locator = locator_for(document)
    sheet = require_sheet(load_table(document), document.folder, locator, choices)
    return read_sheets([sheet], choices, "a table")


def read_shards(tree: Tree, choices: Choices) -> Reading | None:
    """Read the Parquet or Arrow files of a Hugging Face dataset, which hold the images too."""
    if tree.class_like_folders:
        return None
    shards = [
        Document(folder, name)
        for _, folder in tree.top.walk()
        for name in folder.other_files
        if name.lower().endswith(SHARD_SUFFIXES) and not name.startswith("cache-")
    ]
    if not shards:
        return None
    configurations = sorted(
        {
            os.path.dirname(each.folder.path)
            if vocabulary.named_split(each.folder.name)
            else each.folder.path
            for each in shards
        }
    )
    spool = Spool()
    first = load_table(shards[0], spool)
    if not any(map(first.holds_images, first.columns)):
        return None
    if len(configurations) > 1:
        raise CambiumError(f"{tree.top} holds several datasets. Give one: {some(configurations)}.")
    locator = Locator(tree.top, tree.split_of)
    tables = [first, *(load_table(shard, spool) for shard in shards[1:])]
    splits = list(map(tree.split_of_document, shards))
    sheets = []
    others = []
    for shard, table, split in zip(shards, tables, splits, strict=True):
        if split is None and "train" in splits:
            others.append(tree.name(shard))
        elif len(table):
            sheets.append(require_sheet(table, shard.folder, locator, choices, split))
    reading = read_sheets(sheets, choices, f"{shards[0].suffix[1:].capitalize()} files")
    reading.leave_out(len(others), "file", "outside the splits", others)
    return reading


def read_tables(tree: Tree, choices: Choices) -> Reading | None:
    """Read the tables beside the images, unless class folders say all that they say."""
    sheets, faults = _find_sheets(tree, choices)
    labelling = [
        (document, sheet)
        for document, sheet in sheets
        if sheet.columns.has_labels or sheet.columns.candidates
    ]
    asks_for_table = choices.given.label_column is not None or any(
        sheet.columns.label and sheet.columns.label == sheet.table.find(remembered)
        for _, sheet in labelling
        if sheet.table.headed and (remembered := choices.remembered.label_column)
    )
    if choices.given.class_level is not None and choices.given.label_column is None:
        by_folders = True
    elif tree.class_like_folders and not asks_for_table:
        by_folders = not [each for each in labelling if _overrules_folders(tree, *each, choices)]
    else:
        by_folders = not labelling
        for document, fault in faults:
            expected = is_named_as_labels(document) and document.suffix != ".txt"
            if not labelling and (
                asks_for_table or expected or document.suffix in SPREADSHEET_SUFFIXES
            ):
                raise fault
            if tree.split_of_document(document) == "train" and expected:
                raise fault

    if by_folders:
        if not sheets:
            return None
        held_out = held_out_paths(sheet for _, sheet in sheets)
        try:
            reading = read_class_folders(tree, choices, held_out)
        except CambiumError as error:
            if tree.class_like_folders or labelling:
                raise
            unused = some([tree.name(document) for document, _ in sheets])
            advice = f"If {unused} has the labels, name their column by {flag('label_column')}."
            raise CambiumError(f"{error} {advice}") from None
        reading.options = ("class_level", "path_column", "split_column")
        return reading

    # Beside `train.csv`, a table that no split names describes the classes or the photos.
    splits = {sheet.split for _, sheet in labelling}
    used = [
        (document, sheet)
        for document, sheet in sheets
        if sheet.split in ("val", "test")
        or ((document, sheet) in labelling and (sheet.split or "train" not in splits))
    ]
    if any(
        is_named_as_labels(document) and sheet.split not in ("val", "test")
        for document, sheet in used
    ):
        used = [
            each
            for each in used
            if is_named_as_labels(each[0]) or each[1].split or each[1].columns.is_certain
        ]
    _apply_marks([sheet for _, sheet in used], [sheet for _, sheet in sheets])
    listed = some([tree.name(document) for document, _ in used], 3)
    reading = read_sheets(
        [sheet for _, sheet in used], choices, f"the table{'s' if len(used) > 1 else ''} {listed}"
    )
    reading.options = OPTIONS
    unused = [tree.name(document) for document, sheet in labelling if (document, sheet) not in used]
    unused += [tree.name(document) for document, _ in faults if is_named_as_labels(document)]
    reading.leave_out(len(unused), "other table", "", unused)
    _note_unlisted_photos(tree, [sheet for _, sheet in used], reading)
    return reading


def _apply_marks(used: Sequence[Sheet], sheets: Sequence[Sheet]) -> None:
    """Hold out the rows that a table without labels, such as `splits.csv`, marks as test data."""
    held_out = held_out_paths(sheet for sheet in sheets if all(sheet is not each for each in used))
    for sheet in used if held_out else ():
        for row, image in enumerate(sheet.images):
            if isinstance(image, str) and os.path.normpath(image) in held_out:
                sheet.splits[row] = held_out[os.path.normpath(image)]


def _find_sheets(
    tree: Tree, choices: Choices
) -> tuple[list[tuple[Document, Sheet]], list[tuple[Document, CambiumError]]]:
    """Return the documents that list images, and those that might but cannot be read."""
    locator = Locator(tree.top, tree.split_of)
    sheets, faults = [], []
    for document in tree.documents:
        if document.suffix not in (*SUFFIXES, *UNSUPPORTED_SUFFIXES):
            continue
        if not NOT_LABELS.isdisjoint(vocabulary.words(document.stem)):
            continue
        split = tree.split_of_document(document)
        try:
            table = load_table(document)
        except CambiumError as error:
            faults.append((document, error))
            continue
        try:
            if sheet := as_sheet(table, document.folder, locator, choices, split):
                sheets.append((document, sheet))
            elif is_named_as_labels(document) and not tree.class_like_folders:
                require_sheet(table, document.folder, locator, choices, split)
                raise CambiumError(f"None of the images that {document} lists is in {tree.top}.")
        except UnclearSplitError:
            raise  # passing over the table would learn its test rows
        except CambiumError as error:
            faults.append((document, error))
    return sheets, faults


def _overrules_folders(tree: Tree, document: Document, sheet: Sheet, choices: Choices) -> bool:
    """Tell whether a table, and not the class folders, labels its images. Refuse if in doubt."""
    table, columns = sheet.table, sheet.columns
    folders = {os.path.normpath(leaf.folder.path): leaf.names for leaf in tree.leaves}
    paths = [
        folders.get(os.path.dirname(os.path.normpath(image))) if isinstance(image, str) else None
        for image in sheet.images
    ]
    if not any(paths):
        return False
    if columns.has_labels and (columns.is_certain or is_named_as_labels(document)):
        readings = [read_labels(table, columns, choices.literal_labels)]
    else:
        readings = [list(map(str, table.columns[column])) for column in columns.candidates]
    for level in range(1, max(map(len, folders.values())) + 1):
        for labels in readings:
            pairs = {
                (names.outline(name_at(path, level)), names.outline(label))
                for path, label in zip(paths, labels, strict=True)
                if path and label
            }
            if _match_one_to_one(pairs):
                return level > 1 and columns.is_certain
    if not columns.is_certain and not is_named_as_labels(document):
        return False
    folder_names = {names.outline(name) for path in folders.values() for name in path}
    unrelated = folder_names.isdisjoint(map(names.outline, set(readings[0])))
    if columns.is_certain and is_named_as_labels(document) and unrelated:
        return True
    if choices.remembered.class_level is not None:
        return False
    by_table = (
        flag("label_column", columns.candidates[0]) if columns.candidates else f"{document} itself"
    )
    raise CambiumError(
        f"{tree.name(document)} and the folders of {tree.top} label the images differently. "
        f"Choose one:\n  {by_table}: {some(sorted(set(readings[0])), 4)}\n"
        f"  {flag('class_level', 1)}: {some(tree.class_like_folders, 4)}"
    )


def _match_one_to_one(pairs: set[tuple[str, str]]) -> bool:
    """Tell whether folders and labels form the same classes, with no name used for another."""
    folders = {folder for folder, _ in pairs}
    labels = {label for _, label in pairs}
    swapped = any(
        label in folders and label != folder and not label.isdecimal() for folder, label in pairs
    )
    return len(folders) == len(labels) == len(pairs) and not swapped


def _note_unlisted_photos(tree: Tree, sheets: Sequence[Sheet], reading: Reading) -> None:
    listed = {
        os.path.normpath(image)
        for sheet in sheets
        for image in sheet.images
        if not isinstance(image, Source)
    }
    unlisted = [
        path
        for _, folder in tree.top.walk()
        for path in folder.image_paths()
        if os.path.normpath(path) not in listed
    ]
    # Two levels are enough to recognise what is meant.
    folders = dict.fromkeys(
        os.sep.join(tree.name(folder).split(os.sep)[:2])
        for folder in dict.fromkeys(map(os.path.dirname, unlisted))
    )
    reading.leave_out(len(unlisted), "photo", "that no table lists", folders)
