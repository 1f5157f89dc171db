"""Where the files of named datasets are looked for, and where downloads go."""

from collections.abc import Iterable
from pathlib import Path

from cambium.store.files import cache_folder


def download_folder(data_dir: Path | None) -> Path:
    return data_dir or cache_folder() / "datasets"


def first_existing(data_dir: Path | None, relative: Iterable[str]) -> Path | None:
    """Looks in `data_dir` if one is given, and otherwise in `./data` and among the downloads."""
    roots = [data_dir] if data_dir else [Path("data"), download_folder(None)]
    candidates = [root / name for name in relative for root in roots]
    return next((path for path in candidates if path.exists()), None)
