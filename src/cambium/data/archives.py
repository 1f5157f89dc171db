"""Zip and tar archives, read as folders. No member is ever written under its own name."""

import io
import lzma
import os
import tarfile
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, NamedTuple

from cambium.data.listing import Folder, is_system_name
from cambium.data.sources import Source
from cambium.errors import CambiumError
from cambium.store.documents import GIB, MIB, require_within_limit

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MOST_MEMBERS = 5_000_000
MOST_LEVELS = 100
MEMBER_LIMIT = 2 * GIB
# Photos hardly compress, and bitmaps tenfold. Archives that unpack to less than 1 GiB always pass.
MOST_EXPANSION = 200


def is_archive(path: str) -> bool:
    return path.lower().endswith((".zip", *TAR_SUFFIXES))


def require_modest_expansion(path: str, packed_size: int, unpacked_size: int) -> None:
    """Refuse a file that unpacks to far more than images would."""
    if unpacked_size > max(GIB, MOST_EXPANSION * packed_size):
        raise CambiumError(
            f"{path} unpacks to more than the limit of {MOST_EXPANSION} times its size."
        )


def open_archive(path: str) -> Folder:
    """Return the folder that an archive holds."""
    archive = Archive(os.path.normpath(path))
    with _naming_damage(f"{path} cannot be read as an archive: "):
        if zipfile.is_zipfile(path) and not path.lower().endswith(".tar"):
            _add_zip_members(archive)
        elif path.lower().endswith(".zip") and not tarfile.is_tarfile(path):
            raise zipfile.BadZipFile("it is incomplete, or not a zip file")
        else:
            _add_tar_members(archive)
    return Folder(archive.path, archive)


class Member(NamedTuple):
    """A file in an archive."""

    size: int
    fetch: Callable[[], bytes]


class Archive:
    """The `Storage` of an archive's members, whose paths begin with the archive's own."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.members: dict[str, Member] = {}
        self._folders: dict[str, set[str]] = defaultdict(set)
        self._files: dict[str, set[str]] = defaultdict(set)
        self._count = 0
        self._packed_size = os.path.getsize(path)
        self._unpacked_size = 0

    def admit(self, name: str, size: int) -> str | None:
        """Check a member against the limits. Return its path, or None if it is hidden."""
        self._count += 1
        self._unpacked_size += size
        if self._count > MOST_MEMBERS:
            raise CambiumError(f"{self.path} has more than the limit of {MOST_MEMBERS:,} files.")
        require_modest_expansion(self.path, self._packed_size, self._unpacked_size)
        require_within_limit(f"{name} in {self.path}", size, "a file in an archive", MEMBER_LIMIT)
        parts = _parts(name)
        if ".." in parts:
            raise CambiumError(f"{self.path} has a file outside its own folder: {name!r}.")
        if len(parts) > MOST_LEVELS:
            raise CambiumError(f"{self.path} has more than the limit of {MOST_LEVELS} levels.")
        return None if not parts or any(map(is_system_name, parts)) else self.path_of(name)

    def path_of(self, name: str) -> str:
        return os.sep.join([self.path, *_parts(name)])

    def add(self, path: str, member: Member) -> None:
        self.members[path] = member
        folder, _, name = path.rpartition(os.sep)
        self._files[folder].add(name)
        while folder != self.path:
            folder, _, name = folder.rpartition(os.sep)
            self._folders[folder].add(name)

    def entries(self, path: str) -> tuple[list[str], list[str]]:
        return list(self._folders.get(path, ())), list(self._files.get(path, ()))

    def real_path(self, path: str) -> str:
        return path

    def is_file(self, path: str) -> bool:
        return os.path.normpath(path) in self.members

    def size(self, path: str) -> int:
        return self._member(path).size

    def open(self, path: str) -> IO[bytes]:
        with _naming_damage(f"Cannot read {path}: "):
            return io.BytesIO(self._member(path).fetch())

    def source(self, path: str) -> Source:
        return Source(path, partial(self._fetch, path))

    def _fetch(self, path: str) -> bytes:
        with _naming_damage(""):
            return self._member(path).fetch()

    def _member(self, path: str) -> Member:
        if not self.is_file(path):
            raise CambiumError("there is no such file in the archive")
        return self.members[os.path.normpath(path)]


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


@contextmanager
def _naming_damage(prefix: str) -> Iterator[None]:
    damage = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError)
    try:
        yield
    except (*damage, NotImplementedError, ValueError) as error:
        raise CambiumError(prefix + str(error).partition("\n")[0].rstrip(":")) from error


def _add_zip_members(archive: Archive) -> None:
    """List a zip file, whose members are read in place."""
    file = zipfile.ZipFile(archive.path)
    lock = threading.Lock()  # ZipFile counts its open members without one

    def fetch(info: zipfile.ZipInfo) -> bytes:
        with lock, file.open(info) as member:
            return member.read(info.file_size + 1)  # without a size, it would unpack any amount

    for info in file.infolist():
        if info.flag_bits & 0x1:
            raise CambiumError(f"{archive.path} needs a password. Unpack it, and give the folder.")
        # zipfile cannot bound what the other methods unpack to, and lacks Deflate64.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise CambiumError(
                f"{archive.path} uses an unsupported compression. Unpack it, and give the folder."
            )
        name = _zip_name(info)
        path = archive.admit(name, info.file_size)
        if path and not name.endswith(("/", "\\")):
            archive.add(path, Member(info.file_size, partial(fetch, info)))


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Return a member's name. macOS writes UTF-8 without setting the flag that says so."""
    if info.flag_bits & 0x800:
        return info.filename
    try:
        return info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename


class _TarHeader(tarfile.TarInfo):
    """Bounds long names and attributes, which tarfile reads whole before it yields a member."""

    def _proc_member(self, file: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses
        if self.type in b"LKxgX" and self.size > MIB:
            raise tarfile.ReadError("a header is larger than the limit of 1 MiB")
        return super()._proc_member(file)  # type: ignore[misc]


def _add_tar_members(archive: Archive) -> None:
    """List a tar file. A compressed one cannot seek, so its members go to a spool."""
    file = tarfile.open(archive.path, tarinfo=_TarHeader)  # noqa: SIM115
    weakref.finalize(archive, file.close)
    stream: Any = file.fileobj
    spool = None if isinstance(stream, io.BufferedReader) else Spool()
    lock = threading.Lock()

    def chunks(info: tarfile.TarInfo) -> Iterator[bytes]:
        content = file.extractfile(info)
        assert content is not None
        return iter(partial(content.read, MIB), b"")

    def fetch(info: tarfile.TarInfo) -> bytes:
        with lock:
            return b"".join(chunks(info))

    for info in file:
        path = archive.admit(info.name, info.size)
        if path and info.isfile():
            reader = spool.add(chunks(info)) if spool else partial(fetch, info)
            archive.add(path, Member(info.size, reader))
        elif path and (info.islnk() or info.issym()):
            start = os.path.dirname(path) if info.issym() else archive.path
            archive.add(path, _link(archive, os.path.join(start, info.linkname)))
    # tarfile stops silently at a cut or a bad header. Reading on also verifies gzip's checksum.
    if stream.tell() - file.offset < tarfile.BLOCKSIZE or any(
        stream.read(MIB)[: tarfile.BLOCKSIZE]
    ):
        raise tarfile.ReadError("it is incomplete or damaged")


def _link(archive: Archive, target: str) -> Member:
    """Return a link, which leads to another member or nowhere, and never to the disk."""

    def fetch() -> bytes:
        member = archive.members.get(os.path.normpath(target))
        if member is None or not member.size:
            raise CambiumError("it is a link to no file in the archive")
        return member.fetch()

    return Member(0, fetch)


class Spool:
    """A temporary file for images that cannot be read where they lie.

    It has no name, so it goes however the process ends.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self.size = 0
        weakref.finalize(self, self._file.close)

    def add(self, chunks: Iterable[bytes]) -> Callable[[], bytes]:
        """Store the joined chunks, and return a function that reads them back."""
        start = self.size
        for chunk in chunks:
            self._append(memoryview(chunk))
        return partial(self._read, start, self.size - start)

    def _append(self, chunk: memoryview) -> None:
        try:
            with self._lock:
                self._file.seek(self.size)
                while chunk:
                    written = self._file.write(chunk)
                    self.size += written
                    chunk = chunk[written:]
        except OSError as error:
            raise CambiumError(
                f"Cannot unpack images into {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)
