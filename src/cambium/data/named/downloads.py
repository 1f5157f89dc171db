"""Finding the local copy of a named dataset, or downloading it and checking its checksum."""

import hashlib
import http.client
import logging
import urllib.request
from collections.abc import Iterable, Sequence
from pathlib import Path

from cambium import progress
from cambium.data.layouts.base import Choices, as_splits
from cambium.data.layouts.class_folders import read_class_folders
from cambium.data.layouts.tree import FolderTree
from cambium.data.listing import Folder
from cambium.data.read_options import ReadOptions
from cambium.data.splits import Splits
from cambium.errors import CambiumError
from cambium.store.files import cache_folder, replacing

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30


def download_folder(data_dir: Path | None) -> Path:
    return data_dir or cache_folder() / "datasets"


def first_existing(data_dir: Path | None, relative: Iterable[str]) -> Path | None:
    """Look in `data_dir` if one is given, and otherwise in `./data` and among the downloads."""
    roots = [data_dir] if data_dir else [Path("data"), download_folder(None)]
    candidates = [root / name for name in relative for root in roots]
    return next((path for path in candidates if path.exists()), None)


def read_local_copy(root: Path) -> Splits:
    """Read a dataset's split and class folders. Deeper folders belong to the class above."""
    choices = Choices(remembered=ReadOptions(class_level=1))
    reading = read_class_folders(FolderTree(Folder(root)), choices)
    splits = as_splits(reading, str(root), choices, "run")
    if reading.left_out:
        log.warning("Left out of %s: %s.", root, "; ".join(reading.left_out))
    return splits


def checksum_of(path: Path, kind: str = "MD5") -> str:
    """Return a file's hash. MD5 is what most datasets' authors publish."""
    with path.open("rb") as file:
        return hashlib.file_digest(
            file, lambda: hashlib.new(kind, usedforsecurity=False)
        ).hexdigest()


def download(urls: Sequence[str], checksum: str, target: Path, kind: str = "MD5") -> Path:
    """Try the mirrors in turn, and keep the first file whose checksum is right."""
    failures = []
    for url in urls:
        try:
            with replacing(target) as partial:
                _fetch(url, partial)
                if (actual := checksum_of(partial, kind)) != checksum:
                    raise CambiumError(f"its {kind} is {actual}, not {checksum}")
            return target
        except (OSError, http.client.HTTPException, CambiumError) as error:
            failures.append(f"{url} ({error})")
    raise CambiumError(
        f"Could not download {'; '.join(failures)}. "
        f"Get the file by other means and put it in {target.parent}."
    )


def _fetch(url: str, target: Path) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as reply, target.open("wb") as file:
        size = int(reply.headers.get("Content-Length") or 0)
        with progress.bar(f"Downloading {url.rpartition('/')[2]}", size) as advance:
            while block := reply.read(2**20):
                advance(file.write(block))
