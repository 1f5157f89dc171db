"""Single images and columns as programs hold them: paths, open files, bytes, arrays and series."""

import os
from functools import partial
from typing import Any

from PIL import Image

from cambium.data.decoding import as_file
from cambium.data.sources import Source
from cambium.errors import CambiumError
from cambium.store.documents import GIB, MIB, require_within_limit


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
        own_names = (getattr(image, attribute, None) for attribute in ("filename", "name"))
        name = next((each for each in own_names if each and isinstance(each, str)), name)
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
    if isinstance(image, str | os.PathLike | dict) or is_open_file(image):
        if isinstance(image, dict) and "bytes" not in image:
            raise CambiumError("a dict is not an image")
        return source_of(image, "the image").read()
    return bytes(image) if isinstance(image, bytes | bytearray | memoryview) else as_file(image)
