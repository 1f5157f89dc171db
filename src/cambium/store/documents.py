"""Reading files whole. They may be a stranger's, so each has a limit and must be a plain file."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from cambium.errors import CambiumError

MIB, GIB = 2**20, 2**30


def read_bytes(path: Path, kind: str = "such a file", limit: int = 16 * GIB) -> bytes:
    size = path.stat().st_size
    if not path.is_file():  # a pipe or a device may never end
        raise CambiumError(f"{path} is not a plain file.")
    require_within_limit(path, size, kind, limit)
    return path.read_bytes()


def require_within_limit(name: str | Path, size: int, kind: str, limit: int) -> None:
    if size > limit:
        raise CambiumError(f"{name} is larger than the limit for {kind}, {_in_units(limit)}.")


def read_text(path: Path, kind: str, limit: int) -> str:
    return as_text(read_bytes(path, kind, limit), path)


def as_text(content: bytes, name: str | Path) -> str:
    """Decode UTF-8, with a byte-order mark or without. Line ends stay as they are."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise CambiumError(
            f"{name} is not UTF-8 text. Save it as UTF-8; a spreadsheet calls that 'CSV UTF-8'."
        ) from None


def read_json(path: Path) -> Any:
    """Parse a JSON file. Raises `ValueError` for whatever is not JSON."""
    try:
        return json.loads(read_bytes(path, "JSON", 2 * GIB))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_array(path: Path, kind: str = "an array", limit: int = 16 * GIB) -> np.ndarray:
    """Read a `.npy` file without pickles. Raises `ValueError` for any other."""
    content = read_bytes(path, kind, limit)
    try:
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # its header goes through Python's parser, and may promise any size
        raise ValueError(f"it is no NumPy array ({type(error).__name__})") from error


def _in_units(size: int) -> str:
    return f"{size // GIB} GiB" if size >= GIB else f"{size // MIB} MiB"
