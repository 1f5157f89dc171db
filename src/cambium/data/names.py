"""When two spellings name the same class."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from cambium.errors import CambiumError

MOST_CLASSES = 100_000
SURROGATE = re.compile("[\ud800-\udfff]")


def tidy(name: str) -> str:
    """Composed accents (macOS decomposes them), and single spaces between words only.

    Exports of a fixed width pad with NUL.
    """
    return " ".join(unicodedata.normalize("NFC", name).replace("\0", " ").split())


def checked(name: str) -> str:
    if not tidy(name):
        raise CambiumError("A class name is empty.")
    if SURROGATE.search(name):  # how Python holds a file name's undecodable bytes
        raise CambiumError(f"The class name {name!a} is not valid Unicode. Rename it.")
    return tidy(name)


@lru_cache(2**17)
def key(name: str) -> str:
    """Equal for names that differ only in case, spacing or Unicode form.

    A single letter keeps its case: `A` and `a` are two classes in datasets of characters.
    """
    name = tidy(name)
    return name if len(name) == 1 else name.casefold()


def outline(name: str) -> str:
    """Equal for names that may be one class, although their keys differ: `RedWine`, `red_wine`."""
    return re.sub(r"[\s_\-\u200b-\u200d\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())


def require_few_enough(classes: int) -> None:
    if classes > MOST_CLASSES:
        raise CambiumError(f"{classes:,} classes are more than the limit of {MOST_CLASSES:,}.")


def require_distinct(names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        other = seen.setdefault(key(name), name)
        if other != name:
            raise CambiumError(
                f"The class names {other!r} and {name!r} differ only in letter case. "
                "Spell them alike if they are one class, or rename one if they are two."
            )
