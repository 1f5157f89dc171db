"""One image, wherever it is kept, identified by its content."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

import numpy as np
from PIL import Image

from cambium.data.decoding import decode, raw_header
from cambium.data.view import View
from cambium.errors import CambiumError
from cambium.store.documents import GIB

ID_BYTES = 16


class Source:
    """A name for messages, and a way to get the image as the bytes of a file."""

    __slots__ = ("_fetch", "_id", "name")

    def __init__(self, name: str, fetch: Callable[[], bytes]) -> None:
        self.name, self._fetch = name, fetch
        self._id: bytes | None = None

    @classmethod
    def file(cls, path: str) -> Self:
        return cls(path, partial(_read_file, path))

    @property
    def id(self) -> bytes:
        """A hash of the content: equal for equal files, whatever their names."""
        if self._id is None:
            self.read()
        assert self._id is not None
        return self._id

    @property
    def known_id(self) -> bytes | None:
        """`id`, if that takes no reading."""
        return self._id

    def read(self) -> bytes:
        try:
            content = self._content()
        except (OSError, ValueError, CambiumError) as error:
            raise self._failure(getattr(error, "strerror", None) or error) from error
        found = hashlib.sha256(content).digest()[:ID_BYTES]
        if self._id not in (None, found):  # its features would be cached under the old hash
            raise self._failure("changed while in use (a dataset must not transform at random)")
        self._id = found
        return content

    def open(self, view: View | None = None) -> Image.Image:
        """Decodes the image to upright RGB, as the view asks."""
        content = self.read()
        with self.named_in_errors():
            if view is None:
                return decode(content)
            return decode(content, view.least_side, view.pixel_range, view.applies_profiles)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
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
        self.name, self.pixels, self._id = name, pixels, None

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
