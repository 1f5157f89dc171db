"""Finding the image that a cell means: a path, a bare id, or an address on another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from os.path import commonprefix
from typing import NamedTuple
from urllib.parse import unquote

from cambium.data import names, vocabulary
from cambium.data.decoding import is_image_name
from cambium.data.listing import Folder
from cambium.data.splits import Split
from cambium.errors import CambiumError

URL = re.compile(r"[a-z][a-z\d]+://", re.IGNORECASE)
FOREIGN = re.compile(r"/|\.\./|[a-z]:/|[a-z\d]+://", re.IGNORECASE)
LOCAL_FILES = "/data/local-files/?d="  # how Label Studio serves a folder
UPLOAD_PREFIX = re.compile(r"^[\da-f]{8}(-|__)")  # what it puts before an uploaded file's name
NO_PHOTOS = vocabulary.word_set("mask masks segmentation segmentations trimaps thumbnails thumbs")


class Candidate(NamedTuple):
    """An image that a cell may mean."""

    path: str
    parts: tuple[str, ...]
    """The folders below the searched one, and the file's name, in lower case."""
    split: Split | None


class Locator:
    """Finds images where a table says that they are, or else by name below one folder."""

    def __init__(self, searched: Folder | None, split_of: Callable[[str], Split | None]) -> None:
        self.searched = searched
        self.split_of = cache(split_of)

    def find(self, cell: str, start: Folder, split: Split | None = None) -> str | None:
        """Return the path of a cell's image. `start` is where relative paths begin."""
        path = self.as_written(cell, start)
        if not URL.match(cell) and start.storage.is_file(path):
            return path
        return self._search(cell, split)

    def as_written(self, cell: str, start: Folder) -> str:
        """Return a cell's path, whether or not a file is there."""
        return os.path.join(start.path, cell.replace("\\", "/"))

    @cached_property
    def _index(self) -> dict[str, list[Candidate]]:
        """The images below the searched folder, by the keys of their names."""
        index = defaultdict(list)
        for folders, folder in self.searched.walk() if self.searched else ():
            parents = tuple(map(_folded, folders))
            split = self.split_of(folder.path)
            for name, path in zip(folder.images, folder.image_paths(), strict=True):
                index[_key(name)].append(Candidate(path, (*parents, _folded(name)), split))
        return index

    def _search(self, cell: str, split: Split | None) -> str | None:
        """Return the image of this name that shares the most folders with the cell's path."""
        address = cell.replace("\\", "/")
        foreign = bool(FOREIGN.match(address))
        if LOCAL_FILES in address:
            address = unquote(address.partition(LOCAL_FILES)[2])
        elif URL.match(address) or "/upload/" in address:
            address = unquote(address.partition("?")[0])
        parts = [_folded(part) for part in address.split("/") if part not in ("", ".")]
        if not parts:
            return None
        name = parts[-1]
        if _key(name) not in self._index:
            name = UPLOAD_PREFIX.sub("", name)

        upwards = tuple(parts[-2::-1])  # the folders above the file, the nearest first
        ranked = defaultdict(list)
        for candidate in self._index.get(_key(name), ()):
            shared = len(commonprefix([upwards, candidate.parts[-2::-1]]))  # noqa: RUF071
            if not foreign and shared < min(len(parts), len(candidate.parts)) - 1:
                continue  # `dog/1.jpg` cannot stand in for a missing `cat/1.jpg`
            if split == "train" and candidate.split == "test" and not shared:
                continue  # test images are often numbered from 1 again
            rank = (
                shared,
                candidate.split == (split or "train"),
                candidate.split != "test",
                NO_PHOTOS.isdisjoint(vocabulary.words(" ".join(candidate.parts[:-1]))),
                name in (candidate.parts[-1], candidate.parts[-1].rpartition(".")[0]),
            )
            ranked[rank].append(candidate.path)
        if not ranked:
            return None
        best = ranked[max(ranked)]
        if len(best) > 1:
            raise CambiumError(
                f"{cell!r} could be {best[0]} or {best[1]}. Write the path in full, or move one."
            )
        return best[0]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def _key(name: str) -> str:
    """Reduce a file's name to what survives spreadsheets and uploads: `007.JPG` gives `7`."""
    stem = name.rpartition(".")[0] if is_image_name(name) else name
    return names.whole_number(stem) or re.sub(r"[^-\w.]", "", _folded(stem).replace(" ", "_"))
