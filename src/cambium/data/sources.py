"""One image, wherever it is kept: in a file, an upload, an array or a column of a frame."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
from PIL import Image

from cambium.data.decoding import as_file, decode, raw_header
from cambium.data.view import View
from cambium.errors import CambiumError
from cambium.store.documents import GIB, MIB, require_within_limit

ID_BYTES = 16


class Source:
    """One image: its name for messages, and a way to get it as the bytes of a file."""

    __slots__ = ("_fetch", "_id", "name")

    def __init__(self, name: str, fetch: Callable[[], bytes]) -> None:
        self.name = name
        self._fetch = fetch
        self._id: bytes | None = None

    @classmethod
    def file(cls, path: str) -> Self:
        """Return the source of an image file on the disk."""
        return cls(path, partial(_read_file, path))

    @property
    def id(self) -> bytes:
        """A hash of the content, which is equal for equal files whatever their names."""
        if self._id is None:
            self.read()
        assert self._id is not None
        return self._id

    @property
    def known_id(self) -> bytes | None:
        """The `id` if the image has been read, and otherwise None."""
        return self._id

    def read(self) -> bytes:
        """Return the image's bytes. Refuse them if they differ from those read before."""
        try:
            content = self._content()
        except (OSError, ValueError, CambiumError) as error:
            raise self._failure(getattr(error, "strerror", None) or error) from error
        digest = hashlib.sha256(content).digest()[:ID_BYTES]
        if self._id not in (None, digest):  # its features would be cached under the old hash
            raise self._failure("changed while in use (a dataset must not transform at random)")
        self._id = digest
        return content

    def open(self, view: View | None = None) -> Image.Image:
        """Decode the image to upright RGB, as the view asks."""
        content = self.read()
        with self.named_in_errors():
            if view is None:
                return decode(content)
            return decode(content, view.least_side, view.pixel_range, view.applies_profiles)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Put the image's name before any error that is raised within."""
        try:
            yield
        except CambiumError as error:
            raise self._failure(error) from error

    def _content(self) -> bytes:
        return self._fetch()

    def _failure(self, reason: object) -> CambiumError:
        return CambiumError(f"{self.name}: {reason}")


class ArraySource(Source):
    """An image that is already decoded, as uint8 (H, W, 1 or 3). Batches copy it as it is."""

    __slots__ = ("pixels",)

    def __init__(self, name: str, pixels: np.ndarray) -> None:
        self.name = name
        self.pixels = pixels
        self._id = None

    def open(self, view: View | None = None) -> Image.Image:
        if self.pixels.shape[2] == 1:
            return Image.fromarray(self.pixels[:, :, 0]).convert("RGB")
        return Image.fromarray(self.pixels)

    def _content(self) -> bytes:
        return raw_header(self.pixels.shape) + self.pixels.tobytes()


def _read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_size > 2 * GIB or stat.S_ISCHR(status.st_mode):  # a device may never end
            raise CambiumError("larger than the limit for an image's file, 2 GiB")
        return file.readall()


def column_values(column: Any) -> Any:
    """Return the values of a pandas, Polars or Arrow column by position, with None where missing.

    Anything else is returned as it is.
    """
    if hasattr(column, "columns"):  # iterating over a frame would give its headings
        if len(column.columns) != 1:
            raise CambiumError(f"Give one column of the frame, not {len(column.columns)}.")
        column = column[column.columns[0]]
    if hasattr(column, "isna"):
        pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
        return [None if is_missing else value for value, is_missing in pairs]
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    return column.to_list() if hasattr(column, "to_list") else column


def is_open_file(value: Any) -> bool:
    return callable(getattr(value, "read", None)) and not isinstance(value, Source)


def is_image_object(value: Any) -> bool:
    """Tell whether a value is an image itself, and not a path or a label."""
    if isinstance(value, dict):
        return "bytes" in value
    is_content = isinstance(value, bytes | bytearray | memoryview | Image.Image)
    return is_content or is_open_file(value) or getattr(value, "ndim", 0) > 1


def source_of(image: Any, name: str) -> Source:
    """Wrap a path, an open file or an image. `name` is for those that have none of their own."""
    if isinstance(image, dict) and "bytes" in image:  # as Hugging Face stores an image
        image = image["bytes"] if image["bytes"] is not None else image.get("path")
    if isinstance(image, Source):
        return image
    if isinstance(image, str | os.PathLike):
        return Source.file(os.fspath(image))
    if is_open_file(image):
        file_names = (getattr(image, attribute, None) for attribute in ("filename", "name"))
        name = next((each for each in file_names if each and isinstance(each, str)), name)
        image = _read_open_file(image, name)
    return Source(name, partial(content_of, image))


def _read_open_file(file: Any, name: str) -> bytes:
    """Read a whole file at once, since it may be closed later or readable only once.

    A file that can seek is read from its start, and keeps its position.
    """
    if is_open_file(getattr(file, "file", None)):  # Starlette's uploads read asynchronously
        file = file.file
    try:
        position = file.tell()
        file.seek(0)
    except (AttributeError, OSError, ValueError):
        position = None
    content = bytearray()
    try:
        while chunk := file.read(MIB):
            content += chunk
            require_within_limit(name, len(content), "an image's file", 2 * GIB)
    except (TypeError, UnicodeDecodeError):
        raise CambiumError(f"{name} does not give bytes. Open it with the mode 'rb'.") from None
    except (OSError, ValueError) as error:
        raise CambiumError(f"Cannot read {name}: {error}") from error
    if position is not None:
        file.seek(position)
    return bytes(content)


def content_of(image: Any) -> bytes:
    """Return an image in any form as the bytes of a file."""
    if isinstance(image, str | os.PathLike | dict) or is_open_file(image):
        if isinstance(image, dict) and "bytes" not in image:
            raise CambiumError("a dict is not an image")
        return source_of(image, "the image").read()
    return bytes(image) if isinstance(image, bytes | bytearray | memoryview) else as_file(image)
