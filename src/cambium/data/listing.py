"""Folders and files, listed once and on demand, whether on a disk or in an archive."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import IO, Protocol

from cambium.data.decoding import is_image_name
from cambium.data.sources import Source
from cambium.errors import CambiumError
from cambium.store.documents import as_text, require_within_limit

# What macOS, Windows, Linux and NAS systems (Synology, QNAP, NetApp, WD) keep on a drive.
SYSTEM_NAMES = frozenset(
    {"__macosx", "network trash folder", "temporary items", "thevolumesettingsfolder"}
    | {"$recycle.bin", "recycler", "system volume information", "found.000", "$windows.~bt"}
    | {"lost+found", "lost.dir", "__pycache__", "~snapshot", "#recycle", "#snapshot"}
    | {"@eadir", "@tmp", "@sharebin", "@sharesnap", "@synoresource", "@synologydrive"}
    | {"@recycle", "@recently-snapshot", "@__thumb", "@transcode", "nas_prog"}
)


def is_system_name(name: str) -> bool:
    """Tell whether a file or folder is hidden, or belongs to the drive."""
    return name[0] == "." or name.lower() in SYSTEM_NAMES


class Storage(Protocol):
    """The place where files are kept."""

    def entries(self, path: str) -> tuple[list[str], list[str]]:
        """Return the names of the folders and of the files in a folder."""

    def real_path(self, path: str) -> str: ...

    def is_file(self, path: str) -> bool: ...

    def size(self, path: str) -> int: ...

    def open(self, path: str) -> IO[bytes]: ...

    def source(self, path: str) -> Source: ...


class Disk:
    """The file system."""

    def entries(self, path: str) -> tuple[list[str], list[str]]:
        folders: list[str] = []
        files: list[str] = []
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink():  # DirEntry.is_dir raises on a link that points at itself
                    (folders if os.path.isdir(entry.path) else files).append(entry.name)
                elif entry.is_file():  # reading a pipe would never end
                    files.append(entry.name)
                elif entry.is_dir():
                    folders.append(entry.name)
        return folders, files

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def size(self, path: str) -> int:
        return os.path.getsize(path)

    def open(self, path: str) -> IO[bytes]:
        if not os.path.isfile(path):  # a pipe or a device may never end
            raise CambiumError(f"{path} is not a plain file.")
        return open(path, "rb")

    def source(self, path: str) -> Source:
        return Source.file(path)


DISK = Disk()


class Folder:
    """A folder's visible content, in name order."""

    def __init__(self, path: str | os.PathLike[str], storage: Storage = DISK) -> None:
        self.path = os.fspath(path)
        self.storage = storage
        self.name = os.path.basename(os.path.abspath(self.path))

    def __str__(self) -> str:
        return self.path

    @cached_property
    def _entries(self) -> tuple[list[str], list[str]]:
        folders, files = self.storage.entries(self.path)
        return sorted(folders), sorted(name for name in files if name[0] != ".")

    @cached_property
    def folders(self) -> list["Folder"]:
        names = filterfalse(is_system_name, self._entries[0])
        return [Folder(os.path.join(self.path, name), self.storage) for name in names]

    @cached_property
    def images(self) -> list[str]:
        return list(filter(is_image_name, self._entries[1]))

    @cached_property
    def other_files(self) -> list[str]:
        images = set(self.images)
        return [name for name in self._entries[1] if name not in images]

    @cached_property
    def image_folders(self) -> list["Folder"]:
        """The subfolders that hold images, at any depth."""
        return [each for each in self.folders if any(below.images for _, below in each.walk())]

    def image_paths(self) -> list[str]:
        """Return the paths of the images in this folder itself."""
        prefix = os.path.join(self.path, "")
        return [prefix + name for name in self.images]

    def all_image_paths(self) -> list[str]:
        """Return the paths of the images at any depth, in name order."""
        return in_name_order([path for _, below in self.walk() for path in below.image_paths()])

    def parent(self) -> "Folder":
        return Folder(os.path.normpath(os.path.join(self.path, os.pardir)), self.storage)

    def _real_paths_above(self) -> set[str]:
        parents = Path(os.path.abspath(self.path)).parents
        if not parents:  # the root of a drive
            return set()
        parent = Path(self.storage.real_path(str(parents[0])))
        return {str(each) for each in (parent, *parent.parents)}

    def leads_up(self) -> bool:
        """Tell whether this is a link to a folder above it."""
        return bool(self.folders) and self.storage.real_path(self.path) in self._real_paths_above()

    def walk(self) -> Iterator[tuple[tuple[str, ...], "Folder"]]:
        """Yield this folder and each one below it, with the names that lead there.

        Links are followed, but to no folder twice, nor up to where other classes and splits are.
        """
        if not self.folders:  # the usual class folder, which needs no look at links
            yield (), self
            return
        seen = self._real_paths_above()
        pending: list[tuple[tuple[str, ...], Folder]] = [((), self)]
        while pending:
            names, folder = pending.pop()
            real_path = self.storage.real_path(folder.path)
            if real_path not in seen:
                seen.add(real_path)
                yield names, folder
                pending += [((*names, each.name), each) for each in reversed(folder.folders)]


def in_name_order(paths: list[str]) -> list[str]:
    """Sort paths as a walk meets them, with a folder's files and subfolders in one order."""
    return sorted(paths, key=lambda path: path.replace(os.sep, "\0"))


@dataclass(frozen=True)
class Document:
    """A file that may hold labels."""

    folder: Folder
    name: str

    def __str__(self) -> str:
        return self.path

    @property
    def path(self) -> str:
        return os.path.join(self.folder.path, self.name)

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1].lower()

    def open(self) -> IO[bytes]:
        return self.folder.storage.open(self.path)

    def text(self, kind: str, limit: int) -> str:
        """Return the content as text. `kind` names such files in the refusal of one too large."""
        require_within_limit(self.path, self.folder.storage.size(self.path), kind, limit)
        with self.open() as file:
            return as_text(file.read(), self.path)
