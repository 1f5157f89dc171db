"""Atomic writes, locks, and where the cache lives."""

import errno
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

from cambium.errors import CambiumError

log = logging.getLogger(__name__)

PARTIAL, LOCK = ".partial", ".lock"
LEASE_SECONDS = 30
# What `flock` answers on Lustre without its mount option, NFS without its lock daemon, and FUSE.
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def cache_folder() -> Path:
    """Return `CAMBIUM_CACHE` if it is set, and otherwise the user's cache folder."""
    return Path(os.environ.get("CAMBIUM_CACHE") or platformdirs.user_cache_dir("cambium"))


def is_hidden(path: Path, root: Path) -> bool:
    """Tell whether its name, or that of a folder between `root` and it, begins with a dot."""
    return any(part.startswith(".") for part in path.relative_to(root).parts)


def inside(folder: Path, name: str | Path) -> Path:
    """Return a path to write to, and refuse one that is a link out of the folder."""
    if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
        raise CambiumError(f"{folder / name} is a link out of its folder. Remove it.")
    return folder / name


def stamp(path: Path) -> tuple[int, ...]:
    """Return a value that changes when the file does, and is empty if there is none."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.errno:  # the message should name the file that was meant
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def holding_lock(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock that does not outlive its process, on whichever machine that ran.

    Where the file system has no `flock`, the lock is a lease that its holder keeps renewing, and
    that others take over once it has gone unrenewed for `LEASE_SECONDS`.
    With `wait`, it nests within a thread. Without, a live holder raises `filelock.Timeout`.
    """
    lock = filelock.FileLock(path, is_singleton=wait, fallback_to_soft=False)
    held: AbstractContextManager[object]
    try:
        held = lock.acquire(timeout=-1 if wait else 0)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        held = _acquire_lease(path.with_name(f"{path.name}.lease"), wait)
    with held:
        yield


def _acquire_lease(path: Path, wait: bool) -> AbstractContextManager[object]:
    lease = filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS, is_singleton=wait)
    with suppress(filelock.Timeout):
        return lease.acquire(timeout=0)
    log.warning("%s is locked. Waiting to see whether its holder is still running.", path.parent)
    return lease.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS)


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Make a run's folder, and keep other runs out of it."""
    if folder.is_file():
        raise CambiumError(f"{folder} is a file; results go into a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(holding_lock(inside(folder, LOCK), wait=False))
        except filelock.Timeout:
            raise CambiumError(f"Another run is writing to {folder}.") from None
        yield


def sync_folder(folder: Path) -> None:
    """Make the renames in it survive a power cut. Not every system can open a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)
