"""The layouts of labelled images in folders, archives and files.

To add a layout, write a function that takes a `FolderTree` and the user's `Choices` and returns a
`Reading`, or None if the folder is not of its kind. Then list it in `LAYOUTS`. If users may
give its file of labels instead of the folder, add a case to `read_file` too.
"""

import os
from collections.abc import Callable
from pathlib import Path

from cambium.data.archives import is_archive, open_archive
from cambium.data.decoding import is_image_name
from cambium.data.layouts import coco, data_frames, table_files, yolo
from cambium.data.layouts.base import Choices, Reading
from cambium.data.layouts.tree import FolderTree
from cambium.data.listing import Document, Folder
from cambium.data.tables.files import parse_json
from cambium.data.tables.frames import SHARD_SUFFIXES
from cambium.errors import CambiumError

LayoutReader = Callable[[FolderTree, Choices], Reading | None]

LAYOUTS: tuple[LayoutReader, ...] = (
    yolo.read_yolo,
    coco.read_coco,
    data_frames.read_shards,
)
"""These are tried in order. A folder that is none of them holds tables or class folders."""


def read_path(path: Path, choices: Choices) -> Reading:
    """Read a folder, an archive or a file of labels."""
    if path.is_dir():
        return read_folder(Folder(path), choices)
    if not path.is_file():  # a pipe or a device may never end
        raise CambiumError(f"{path} is not a plain file.")
    if is_archive(path.name):
        return read_folder(open_archive(os.fspath(path)), choices)
    return read_file(Document(Folder(path.parent), path.name), choices)


def read_folder(folder: Folder, choices: Choices) -> Reading:
    """Read a folder as the first layout that fits it."""
    tree = FolderTree(folder)
    for layout in LAYOUTS:
        if reading := layout(tree, choices):
            return reading
    return table_files.read_tables_or_folders(tree, choices)


def read_file(document: Document, choices: Choices) -> Reading:
    """Read a file of labels that the user gave instead of its folder."""
    if is_image_name(document.name):
        raise CambiumError(
            f"{document} is one image, without a label. Give a folder with a folder for each class."
        )
    if yolo.names_classes(document):
        if reading := yolo.read_yolo(
            FolderTree(table_files.images_folder(document)), choices, document
        ):
            return reading
        if document.suffix != ".txt":
            raise CambiumError(f"No images with YOLO's labels were found beside {document}.")
    if document.suffix == ".json" and coco.is_coco(content := parse_json(document)):
        return coco.read_coco_file(document, content, table_files.locator_for(document))
    if document.suffix not in (*table_files.TABLE_SUFFIXES, *SHARD_SUFFIXES) and not _is_text(
        document
    ):
        raise CambiumError(
            f"{document} is in an unsupported format. Cambium reads folders, zip and tar archives, "
            "tables (CSV, text, JSON, Parquet), COCO, YOLO and Synbols files. Save a spreadsheet "
            "as CSV, and unpack other archives."
        )
    return table_files.read_table_file(document, choices)


def _is_text(document: Document) -> bool:
    with document.open() as file:
        start = file.read(4096)
    return b"\0" not in start and "\ufffd" not in start.decode(errors="replace")[:-1]
