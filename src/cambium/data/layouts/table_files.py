"""Finding the tables in a folder, and choosing between them and its class folders."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from cambium.data import names, vocabulary
from cambium.data.archives import Spool
from cambium.data.layouts.base import Choices, Reading
from cambium.data.layouts.class_folders import name_at, read_class_folders
from cambium.data.layouts.label_tables import (
    Sheet,
    as_sheet,
    held_out_paths,
    read_sheets,
    require_sheet,
)
from cambium.data.layouts.tree import FolderTree, is_named_as_labels
from cambium.data.listing import Document, Folder
from cambium.data.read_options import flag
from cambium.data.splits import HELD_OUT, Split
from cambium.data.tables.columns import UnclearSplitError, join_split_files
from cambium.data.tables.files import (
    JSON_SUFFIXES,
    OtherJsonError,
    read_json_table,
    read_text_table,
)
from cambium.data.tables.frames import SHARD_SUFFIXES, read_shard
from cambium.data.tables.labels import row_labels
from cambium.data.tables.locating import Locator
from cambium.data.tables.table import HEADINGS, DataTable, plain
from cambium.errors import CambiumError, some

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst", *JSON_SUFFIXES, ".parquet")
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".mat", ".xml")
ANNOTATION_FOLDERS = vocabulary.word_set("annotations labels meta metadata lists splits")
SPLIT_INDEX = vocabulary.word_set("images.txt train_test_split.txt")  # as CUB-200 has it
# Kaggle's example of an answer lists the test images with made-up labels.
NOT_LABELS = vocabulary.word_set("submission submissions predictions readme license licence")


def load_table(document: Document) -> DataTable:
    """Read a table in whichever format its extension names."""
    if document.suffix in SHARD_SUFFIXES:
        return read_shard(document, Spool())
    if document.suffix in JSON_SUFFIXES:
        return read_json_table(document)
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
    """Return what finds the images of a document that was given alone."""
    folder = images_folder(document)
    return Locator(
        folder,
        lambda path: vocabulary.split_of_path(os.path.relpath(path, folder.path).split(os.sep)),
    )


def read_table_file(document: Document, choices: Choices) -> Reading:
    """Read the one table that a user gave. Its name does not make it test data."""
    locator = locator_for(document)
    sheet = require_sheet(load_table(document), document.folder, locator, choices)
    return read_sheets([sheet], "a table")


class Fault(NamedTuple):
    """A document that might label the images, but cannot be used."""

    document: Document
    error: CambiumError
    table: DataTable | None = None
    """Its content, if only its images or columns were not found."""


def read_tables_or_folders(tree: FolderTree, choices: Choices) -> Reading:
    """Read the tables beside the images, or else the class folders, less any marked test rows."""
    by_document, faults = find_sheets(tree, choices)
    sheets = list(by_document.values())
    labelling = {
        document: sheet
        for document, sheet in by_document.items()
        if sheet.columns.has_labels or sheet.columns.candidates
    }
    if _tables_give_labels(tree, labelling, faults, choices):
        return _read_labelling(tree, list(labelling.values()), sheets, faults)
    try:
        reading = read_class_folders(tree, choices, _test_labels(tree, sheets))
    except CambiumError as error:
        if not sheets or _has_own_folders(tree):
            raise
        unused = some(list(map(tree.name, by_document)))
        advice = f"If {unused} has the labels, name their column by {flag('label_column')}."
        raise CambiumError(f"{error} {advice}") from None
    reading.hold_out(held_out_paths(sheets))
    if sheets:
        reading.options = ("class_level", "path_column", "split_column")
    unusable = [tree.name(fault.document) for fault in faults]
    reading.leave_out(len(unusable), "table", "that cannot be used", unusable)
    return reading


def _test_labels(tree: FolderTree, sheets: list[Sheet]) -> dict[str, tuple[Split, str]]:
    """Return the labels that tables give to test images, where these are names of class folders."""
    classes = {leaf.names[0] for leaf in tree.leaves if leaf.split == "train"}
    labels: dict[str, tuple[Split, str]] = {}
    for sheet in sheets:
        if sheet.split not in HELD_OUT:
            continue
        fitting = [
            each for each in sheet.columns.candidates if sheet.table.distinct(each) <= classes
        ]
        named = [each for each in fitting if plain(each).startswith(("class", "label"))]
        if len(columns := named or fitting) == 1:
            for path, label in zip(sheet.paths, sheet.table.columns[columns[0]], strict=True):
                if isinstance(label, str):
                    labels[path] = (sheet.split, label)
    return labels


def find_sheets(tree: FolderTree, choices: Choices) -> tuple[dict[Document, Sheet], list[Fault]]:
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


def _load_tables(tree: FolderTree) -> tuple[dict[Document, DataTable], list[Fault]]:
    """Return the tables in a folder, and the documents that should be tables but are not."""
    tables = {}
    faults = []
    for document in tree.documents:
        is_table = document.suffix in (*TABLE_SUFFIXES, *UNSUPPORTED_SUFFIXES)
        if not is_table or not NOT_LABELS.isdisjoint(vocabulary.words(document.stem)):
            continue
        try:
            tables[document] = load_table(document)
        except CambiumError as error:
            if document.name in SPLIT_INDEX and SPLIT_INDEX.issubset(document.folder.other_files):
                raise CambiumError(
                    f"{document} is empty or unreadable, so the test photos are unknown. "
                    "Download it again, or remove it to learn every photo."
                ) from error
            is_other_json = isinstance(error, OtherJsonError)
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


def _has_own_folders(tree: FolderTree) -> bool:
    """Tell whether any top folder could be a class."""
    return not all(
        vocabulary.is_container(name) or vocabulary.named_split(name) for name in tree.top_names
    )


def _tables_give_labels(
    tree: FolderTree, labelling: dict[Document, Sheet], faults: list[Fault], choices: Choices
) -> bool:
    """Choose between the tables and the folders. Refuse if the labels may be in a faulty table."""
    asks_for_table = choices.given.label_column is not None
    if not asks_for_table:
        if choices.given.class_level is not None and (_has_own_folders(tree) or not labelling):
            return False
        verdicts = (_overrules_folders(tree, *each, choices) for each in labelling.items())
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


def _is_needed(tree: FolderTree, fault: Fault, has_training_table: bool) -> bool:
    """Tell whether a faulty table is part of the same labels as the sound ones beside it."""
    if not _is_expected(fault.document) or fault.document.suffix in UNSUPPORTED_SUFFIXES:
        return False
    split = tree.split_of_document(fault.document)
    if split and fault.table is None:
        return True
    return split in (None, "train") and not has_training_table  # test images are often withheld


def _casts_doubt_on_folders(tree: FolderTree, fault: Fault) -> bool:
    """Tell whether the folders may only be where the images of a faulty table are kept."""
    tops = set(map(names.outline, tree.top_names))
    table = fault.table
    if table and any(
        not tops.isdisjoint(map(names.outline, table.distinct(each))) for each in table.columns
    ):
        return False  # it names the same classes
    if len(tops) == 1:
        return True
    return _is_expected(fault.document) and fault.document.suffix in (".csv", ".tsv", ".jsonl")


def _read_labelling(
    tree: FolderTree, labelling: list[Sheet], sheets: list[Sheet], faults: list[Fault]
) -> Reading:
    """Read the tables that most plainly hold labels. Others describe the classes or the photos."""

    def rank(sheet: Sheet) -> tuple[bool, bool]:
        return sheet.split == "train", sheet.columns.is_certain

    training = [sheet for sheet in labelling if sheet.split in (None, "train")]
    best = max(map(rank, training), default=None)
    used = [sheet for sheet in training if rank(sheet) == best]
    used += [sheet for sheet in sheets if sheet.split in HELD_OUT]
    held_out = held_out_paths(sheet for sheet in sheets if sheet not in used)

    listed = some([tree.name(sheet.table.name) for sheet in used], 3)
    layout = f"the tables {listed}" if len(used) > 1 else f"the table {listed}"
    reading = read_sheets(used, layout, held_out)
    unused = [sheet.table.name for sheet in labelling if sheet not in used]
    unused += [fault.document.path for fault in faults]
    reading.leave_out(len(unused), "other table", "", map(tree.name, unused))
    _note_unlisted_photos(tree, used, reading)
    return reading


def _note_unlisted_photos(tree: FolderTree, sheets: Sequence[Sheet], reading: Reading) -> None:
    listed = {path for sheet in sheets for path in sheet.paths}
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


def _overrules_folders(
    tree: FolderTree, document: Document, sheet: Sheet, choices: Choices
) -> bool:
    """Tell whether a table, and not the class folders, labels its images. Refuse if in doubt."""
    table, columns = sheet.table, sheet.columns
    if not columns.is_certain and not is_named_as_labels(document):
        return False
    folders = {os.path.normpath(leaf.folder.path): leaf.names for leaf in tree.leaves}
    paths = [folders.get(os.path.dirname(path)) for path in sheet.paths]
    if not any(paths):
        return False
    remembered = choices.remembered.label_column
    if table.headed and remembered and columns.label and columns.label == table.find(remembered):
        return True
    if columns.is_certain:
        readings = [row_labels(table, columns, choices)]
    else:
        readings = [list(map(str, table.columns[column])) for column in columns.candidates]
    distinct = [set(zip(paths, labels, strict=True)) for labels in readings]
    for level in range(1, max(map(len, folders.values())) + 1):
        for rows in distinct:
            pairs = {
                (names.outline(name_at(path, level)), names.outline(label))
                for path, label in rows
                if path and label
            }
            if _match_one_to_one(pairs):
                # A table that agrees is still needed if it settles the level or has better names.
                renames = any(label != name and not label.isdecimal() for name, label in pairs)
                return columns.is_certain and (level > 1 or renames)
    folder_names = {names.outline(name) for path in folders.values() for name in path}
    is_unrelated = folder_names.isdisjoint(map(names.outline, set(readings[0])))
    if columns.is_certain and is_named_as_labels(document) and is_unrelated:
        return True
    if choices.remembered.class_level == 1:
        return False
    by_table = [flag("label_column", column) for column in columns.candidates] or [
        f"{document}, given instead of the folder"
    ]
    lines = [
        f"  {choice}: {some(sorted(set(labels)), 4)}\n"
        for choice, labels in zip(by_table, readings, strict=True)
    ]
    raise CambiumError(
        f"{tree.name(document)} and the folders of {tree.top} label the images differently. "
        f"Choose one:\n{''.join(lines[:12])}"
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
