"""Downloads that are kept only if their checksum is right."""

import hashlib
import http.client
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from cambium import progress
from cambium.errors import CambiumError
from cambium.store.files import replacing

TIMEOUT_SECONDS = 30


def checksum_of(path: Path, kind: str = "MD5") -> str:
    """MD5 is what most datasets' authors publish."""
    with path.open("rb") as file:
        return hashlib.file_digest(
            file, lambda: hashlib.new(kind, usedforsecurity=False)
        ).hexdigest()


def download(urls: Sequence[str], checksum: str, target: Path, kind: str = "MD5") -> Path:
    """Tries the mirrors in turn."""
    failures = []
    for url in urls:
        try:
            with replacing(target) as partial:
                _fetch(url, partial)
                if (found := checksum_of(partial, kind)) != checksum:
                    raise CambiumError(f"its {kind} is {found}, not {checksum}")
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
