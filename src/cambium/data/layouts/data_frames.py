"""Data frames and Hugging Face datasets: in memory, or on a disk as Parquet or Arrow files."""

import os
from collections.abc import Mapping
from typing import Any

from cambium.data import vocabulary
from cambium.data.archives import Spool
from cambium.data.layouts.base import Choices, Reading
from cambium.data.layouts.label_tables import read_sheets, require_sheet
from cambium.data.layouts.tree import FolderTree
from cambium.data.listing import Document, Folder
from cambium.data.splits import Split
from cambium.data.tables.frames import SHARD_SUFFIXES, as_table, read_shard
from cambium.data.tables.locating import Locator
from cambium.errors import CambiumError, some


def read_frames(data: Any, choices: Choices) -> Reading | None:
    """Read a data frame or Hugging Face dataset, or a mapping of splits to them."""
    parts = data if isinstance(data, Mapping) else {None: data}
    tables = {key: as_table(part, key and f"the split {key!r}") for key, part in parts.items()}
    if not tables or None in tables.values():
        return None
    splits: dict[Any, Split | None] = {key: vocabulary.mentioned_split(str(key)) for key in tables}
    others = [str(key) for key in tables if splits[key] is None and len(tables) > 1]
    if others and "train" not in splits.values():
        raise CambiumError(
            f"None of the splits {some(list(map(repr, tables)))} is called 'train'. "
            f"Give one of them, as data[{others[0]!r}]."
        )
    locator = Locator(None, lambda folder: None)
    sheets = [
        require_sheet(table, Folder(""), locator, choices, splits[key])
        for key, table in tables.items()
        if table is not None and str(key) not in others and (len(table) or len(tables) == 1)
    ]
    reading = read_sheets(sheets, f"a {type(data).__name__}")
    reading.leave_out(len(others), "other split", "", others)
    return reading


def read_shards(tree: FolderTree, choices: Choices) -> Reading | None:
    """Read `data/train-00000-of-00002.parquet` and the like, or what `save_to_disk` wrote."""
    if tree.class_like_folders:
        return None
    shards = [
        Document(folder, name)
        for _, folder in tree.top.walk()
        for name in folder.other_files
        if name.lower().endswith(SHARD_SUFFIXES) and not name.startswith("cache-")
    ]
    splits = {shard: _split(tree, shard) for shard in shards}
    others = [shard for shard in shards if splits[shard] is None and "train" in splits.values()]
    shards = [shard for shard in shards if shard not in others]
    if not shards:
        return None
    spool = Spool()
    first = read_shard(shards[0], spool)
    has_image_files = bool(tree.top.images or tree.top.image_folders)
    if has_image_files and not any(map(first.holds_images, first.columns)):
        return None  # it is a table of those files, or of something else
    configurations = sorted(set(map(_configuration, shards)))
    if len(configurations) > 1:
        raise CambiumError(f"{tree.top} holds several datasets. Give one: {some(configurations)}.")

    locator = Locator(tree.top, tree.split_of)
    tables = [first, *(read_shard(shard, spool) for shard in shards[1:])]
    sheets = [
        require_sheet(table, shard.folder, locator, choices, splits[shard])
        for shard, table in zip(shards, tables, strict=True)
        if len(table)
    ]
    reading = read_sheets(sheets, f"{shards[0].suffix[1:].capitalize()} files")
    reading.leave_out(len(others), "file", "outside the splits", map(tree.name, others))
    return reading


def _split(tree: FolderTree, shard: Document) -> Split | None:
    by_folder = None if shard.folder is tree.top else vocabulary.mentioned_split(shard.folder.name)
    return tree.split_of_document(shard) or by_folder


def _configuration(shard: Document) -> str:
    """Return the folder of the dataset that a file belongs to. A repository may hold several."""
    folder = shard.folder
    return os.path.dirname(folder.path) if vocabulary.mentioned_split(folder.name) else folder.path
