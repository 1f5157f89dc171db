"""Deciding between a table and the class folders that its images lie in."""

import os

from cambium.data import names
from cambium.data.layouts.base import Choices
from cambium.data.layouts.label_tables import (
    Sheet,
)
from cambium.data.layouts.nesting import name_at
from cambium.data.layouts.tree import Tree, is_named_as_labels
from cambium.data.listing import Document
from cambium.data.read_options import flag
from cambium.data.tables.labels import read_labels
from cambium.errors import CambiumError, some


def overrules_folders(tree: Tree, document: Document, sheet: Sheet, choices: Choices) -> bool:
    """Tell whether a table, and not the class folders, labels its images. Refuse if in doubt."""
    table, columns = sheet.table, sheet.columns
    if not columns.is_certain and not is_named_as_labels(document):
        return False
    folders = {os.path.normpath(leaf.folder.path): leaf.names for leaf in tree.leaves}
    paths = [
        folders.get(os.path.dirname(os.path.normpath(image))) if isinstance(image, str) else None
        for image in sheet.images
    ]
    if not any(paths):
        return False
    remembered = choices.remembered.label_column
    if table.headed and remembered and columns.label and columns.label == table.find(remembered):
        return True
    if columns.is_certain:
        readings = [read_labels(table, columns, choices)]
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
