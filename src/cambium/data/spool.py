"""A temporary file for images that cannot be read where they lie."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial

from cambium.errors import CambiumError


class Spool:
    """Holds byte strings in a file without a name, which goes however the process ends."""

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
