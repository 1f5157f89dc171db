"""Class names: tidying them, and telling when two spellings name the same class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from cambium.errors import CambiumError

MOST_CLASSES = 100_000
DOMAIN_SEPARATOR = "/"  # between a domain and its class: no folder has it in its name
SURROGATE = re.compile("[\ud800-\udfff]")
WHOLE_NUMBER = re.compile(r"(-?)([0-9]+)(\.0+)?")


def tidy(name: str) -> str:
    """Compose accents, which macOS decomposes, and leave single spaces between words only.

    NUL counts as a space, since exports of a fixed width pad with it.
    """
    return " ".join(unicodedata.normalize("NFC", name).replace("\0", " ").split())


def checked(name: str) -> str:
    """Tidy a name, and refuse one that is empty or not valid Unicode."""
    if not tidy(name):
        raise CambiumError("A class name is empty.")
    if SURROGATE.search(name):  # how Python holds a file name's undecodable bytes
        raise CambiumError(f"The class name {name!a} is not valid Unicode. Rename it.")
    return tidy(name)


@lru_cache(2**17)
def key(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or Unicode form.

    A single letter keeps its case: `A` and `a` are two classes in datasets of characters.
    """
    name = tidy(name)
    return name if len(name) == 1 else name.casefold()


def outline(name: str) -> str:
    """Return a looser key, which is equal for likely spellings such as `RedWine` and `red_wine`."""
    return re.sub(r"[\s_\-\u200b-\u200d\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())


def require_few_enough(classes: int) -> None:
    if classes > MOST_CLASSES:
        raise CambiumError(f"{classes:,} classes are more than the limit of {MOST_CLASSES:,}.")


def require_distinct(names: Iterable[str]) -> None:
    """Refuse names that differ only in letter case."""
    seen: dict[str, str] = {}
    for name in names:
        other = seen.setdefault(key(name), name)
        if other != name:
            raise CambiumError(
                f"The class names {other!r} and {name!r} differ only in letter case. "
                "Spell them alike if they are one class, or rename one if they are two."
            )


def whole_number(name: str) -> str | None:
    """Return the plainest spelling of a whole number: `7` for `007` or `7.0`, and else None."""
    match = WHOLE_NUMBER.fullmatch(name)
    return match[1] + (match[2].lstrip("0") or "0") if match else None


def require_one_spelling(new: Iterable[str], known: Iterable[str] = ()) -> None:
    """Refuse a new class name that is the same number as another name, such as `007` beside `7`.

    Names among `known` always pass, since a stored model may hold both spellings.
    """
    known_names = dict.fromkeys(known)
    spellings = {whole_number(name): name for name in known_names}
    for name in new:
        number = whole_number(name)
        if number is None or name in known_names:
            continue
        other = spellings.setdefault(number, name)
        if other != name:
            raise CambiumError(
                f"The class names {other!r} and {name!r} are the same number. Spell them alike if "
                "they are one class. If they are two, give --literal-labels (in Python, "
                "literal_labels=True)."
            )


def distinct_class_names(classes: Iterable[object]) -> list[str]:
    """Add its number to a name that several classes have, as ImageNet's two cranes do."""
    named = [str(name) for name in classes]
    counts = Counter(map(key, named))
    return [f"{name} ({row})" if counts[key(name)] > 1 else name for row, name in enumerate(named)]
