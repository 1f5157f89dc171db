"""Finding the tables in a folder, and reading those that label its images."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from cambium.data import names, vocabulary
from cambium.data.layouts.agreement import overrules_folders
from cambium.data.layouts.base import Choices, Reading
from cambium.data.layouts.class_folders import read_class_folders
from cambium.data.layouts.label_tables import (
    Sheet,
    as_sheet,
    held_out_paths,
    read_sheets,
    require_sheet,
)
from cambium.data.layouts.tree import Tree, is_named_as_labels
from cambium.data.listing import Document, Folder
from cambium.data.read_options import flag
from cambium.data.sources import Source
from cambium.data.splits import Split
from cambium.data.spool import Spool
from cambium.data.tables import records
from cambium.data.tables.frames import SHARD_SUFFIXES, read_shard
from cambium.data.tables.locating import Locator
from cambium.data.tables.split_columns import UnclearSplitError, join_split_files
from cambium.data.tables.table import HEADINGS, Table, plain
from cambium.data.tables.text import read_text_table
from cambium.errors import CambiumError, some

SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst", *records.SUFFIXES, ".parquet")
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".mat", ".xml")
ANNOTATION_FOLDERS = vocabulary.word_set("annotations labels meta metadata lists splits")
# Kaggle's example of an answer lists the test images with made-up labels.
NOT_LABELS = vocabulary.word_set("submission submissions predictions readme license licence")


def load_table(document: Document) -> Table:
    if document.suffix in SHARD_SUFFIXES:
        return read_shard(document, Spool())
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


class Fault(NamedTuple):
    """A document that might label the images, but cannot be used."""

    document: Document
    error: CambiumError
    table: Table | None = None
    """Its content, if only its images or columns were not found."""


def read_tables_or_folders(tree: Tree, choices: Choices) -> Reading:
    """Read the tables beside the images, or else the class folders, less any marked test rows."""
    found, faults = find_sheets(tree, choices)
    sheets = list(found.values())
    labelling = {
        document: sheet
        for document, sheet in found.items()
        if sheet.columns.has_labels or sheet.columns.candidates
    }
    if _tables_give_labels(tree, labelling, faults, choices):
        return _read_labelling(tree, list(labelling.values()), sheets, faults, choices)
    try:
        reading = read_class_folders(tree, choices, _test_labels(tree, sheets))
    except CambiumError as error:
        if not sheets or _has_own_folders(tree):
            raise
        unused = some(list(map(tree.name, found)))
        advice = f"If {unused} has the labels, name their column by {flag('label_column')}."
        raise CambiumError(f"{error} {advice}") from None
    reading.hold_out(held_out_paths(sheets))
    if sheets:
        reading.options = ("class_level", "path_column", "split_column")
    unusable = [tree.name(fault.document) for fault in faults]
    reading.leave_out(len(unusable), "table", "that cannot be used", unusable)
    return reading


def _test_labels(tree: Tree, sheets: list[Sheet]) -> dict[str, tuple[Split, str]]:
    """Return the labels that tables give to test images, where these are names of class folders."""
    classes = {leaf.names[0] for leaf in tree.leaves if leaf.split == "train"}
    labels: dict[str, tuple[Split, str]] = {}
    for sheet in sheets:
        if sheet.split not in ("val", "test"):
            continue
        fitting = [
            each for each in sheet.columns.candidates if sheet.table.distinct(each) <= classes
        ]
        named = [each for each in fitting if plain(each).startswith(("class", "label"))]
        if len(columns := named or fitting) == 1:
            for image, label in zip(sheet.images, sheet.table.columns[columns[0]], strict=True):
                if isinstance(image, str) and isinstance(label, str):
                    labels[os.path.normpath(image)] = (sheet.split, label)
    return labels


def find_sheets(tree: Tree, choices: Choices) -> tuple[dict[Document, Sheet], list[Fault]]:
    """Return the documents that list images, and those that look as if they should."""
    locator = Locator(tree.top, tree.split_of)
    tables, faults = _load_tables(tree)
    join_split_files(tables)
    sheets = {}
    for document, table in tables.items():
        is_expected = _is_expected(document) or bool(table.headed_as(HEADINGS["label"]))
        has_file_names = any(map(table.names_images, table.columns))
        if not (is_expected or has_file_names) and (
            len(table.columns) < 2 or (document.suffix == ".txt" and tree.class_like_folders)
        ):
            continue  # notes and lists of classes are not worth an index of all images
        split = tree.split_of_document(document)
        try:
            if sheet := as_sheet(table, document.folder, locator, choices, split):
                sheets[document] = sheet
            elif is_expected:
                require_sheet(table, document.folder, locator, choices, split)
                raise CambiumError(f"None of the images that {document} lists is in {tree.top}.")
        except UnclearSplitError:
            raise  # passing over the table would learn its test rows
        except CambiumError as error:
            faults.append(Fault(document, error, table))
    faults.sort(
        key=lambda fault: (not _is_expected(fault.document), tree.documents.index(fault.document))
    )
    return sheets, faults


def _load_tables(tree: Tree) -> tuple[dict[Document, Table], list[Fault]]:
    """Return the tables in a folder, and the documents that should be tables but are not."""
    tables = {}
    faults = []
    for document in tree.documents:
        is_table = document.suffix in (*SUFFIXES, *UNSUPPORTED_SUFFIXES)
        if not is_table or not NOT_LABELS.isdisjoint(vocabulary.words(document.stem)):
            continue
        try:
            tables[document] = load_table(document)
        except CambiumError as error:
            is_other_json = isinstance(error, records.OtherJsonError)
            is_other = is_other_json or document.suffix in (".txt", ".xml", ".mat")
            if _is_expected(document) or not is_other:
                faults.append(Fault(document, error))
    return tables, faults


def _is_expected(document: Document) -> bool:
    """Tell whether a file's name promises labels.

    `labels.txt` is often a list of classes, and `metadata.json` describes a whole dataset.
    """
    if document.suffix == ".txt" or document.name.endswith("metadata.json"):
        return vocabulary.named_split(document.stem) is not None
    return is_named_as_labels(document)


def _has_own_folders(tree: Tree) -> bool:
    """Tell whether any top folder could be a class."""
    tops = {leaf.names[0] for leaf in tree.leaves}
    return not all(vocabulary.is_container(name) or vocabulary.named_split(name) for name in tops)


def _tables_give_labels(
    tree: Tree, labelling: dict[Document, Sheet], faults: list[Fault], choices: Choices
) -> bool:
    """Choose between the tables and the folders. Refuse if the labels may be in a faulty table."""
    asks_for_table = choices.given.label_column is not None
    if not asks_for_table:
        if choices.given.class_level is not None and (_has_own_folders(tree) or not labelling):
            return False
        verdicts = (overrules_folders(tree, *each, choices) for each in labelling.items())
        if tree.class_like_folders and not any(verdicts):
            labelling = {}
    if labelling:
        has_training_table = any(sheet.split == "train" for sheet in labelling.values())
        for fault in faults:
            if _is_needed(tree, fault, has_training_table):
                raise fault.error
        return True
    for fault in faults:
        if asks_for_table or not _has_own_folders(tree):
            raise fault.error
        if _casts_doubt_on_folders(tree, fault) and choices.remembered.class_level != 1:
            advice = f"To take the classes from the folders instead, give {flag('class_level', 1)}."
            raise CambiumError(f"{fault.error} {advice}")
    return False


def _is_needed(tree: Tree, fault: Fault, has_training_table: bool) -> bool:
    """Tell whether a faulty table is part of the same labels as the sound ones beside it."""
    if not _is_expected(fault.document) or fault.document.suffix in UNSUPPORTED_SUFFIXES:
        return False
    split = tree.split_of_document(fault.document)
    if split and fault.table is None:
        return True
    return split in (None, "train") and not has_training_table  # test images are often withheld


def _casts_doubt_on_folders(tree: Tree, fault: Fault) -> bool:
    """Tell whether the folders may only be where the images of a faulty table are kept."""
    tops = {names.outline(leaf.names[0]) for leaf in tree.leaves}
    table = fault.table
    if table and any(
        not tops.isdisjoint(map(names.outline, table.distinct(each))) for each in table.columns
    ):
        return False  # it names the same classes
    if len(tops) == 1:
        return True
    return _is_expected(fault.document) and fault.document.suffix in (".csv", ".tsv", ".jsonl")


def _read_labelling(
    tree: Tree, labelling: list[Sheet], sheets: list[Sheet], faults: list[Fault], choices: Choices
) -> Reading:
    """Read the tables that most plainly hold labels. Others describe the classes or the photos."""

    def rank(sheet: Sheet) -> tuple[bool, bool]:
        return sheet.split == "train", sheet.columns.is_certain

    training = [sheet for sheet in labelling if sheet.split in (None, "train")]
    best = max(map(rank, training), default=None)
    used = [sheet for sheet in training if rank(sheet) == best]
    used += [sheet for sheet in sheets if sheet.split in ("val", "test")]
    held_out = held_out_paths(sheet for sheet in sheets if sheet not in used)

    listed = some([tree.name(sheet.table.name) for sheet in used], 3)
    layout = f"the tables {listed}" if len(used) > 1 else f"the table {listed}"
    reading = read_sheets(used, choices, layout, held_out)
    unused = [sheet.table.name for sheet in labelling if sheet not in used]
    unused += [fault.document.path for fault in faults]
    reading.leave_out(len(unused), "other table", "", map(tree.name, unused))
    _note_unlisted_photos(tree, used, reading)
    return reading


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
