"""Errors whose message is meant for the user, and helpers that word them."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class CambiumError(Exception):
    """A request that cannot be met. The command line prints the message and no traceback.

    Example:
        ```python
        try:
            model.learn("photos")
        except cambium.CambiumError as error:
            print(error)
        ```
    """


class UnsuitableError(CambiumError):
    """A method declines a request before doing any work."""


class RejectedError(CambiumError):
    """An update failed its check, and was not saved. `report` says what it would have changed.

    Example:
        ```python
        try:
            cambium.learn("shop", "delivery", check="checks", max_drop=10)
        except cambium.RejectedError as error:
            print(error.report.check.losses)
        ```
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class DamagedError(CambiumError):
    """A file of a model, `path`, is missing or not as it was written."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return (
            f"{self.path} is missing or damaged. Restore it from a copy, or return to an intact "
            f"version with: cambium rollback {self.path.parent.parent}"
        )


class UnreadableImagesError(CambiumError):
    """Some images cannot be read. `faults` has a line on each: its name and what is wrong."""

    def __init__(self, faults: Sequence[str]) -> None:
        super().__init__(faults)
        self.faults = list(faults)

    def __str__(self) -> str:
        listed = "".join(f"  {fault}\n" for fault in self.faults)
        return (
            f"{len(self.faults)} of the images cannot be read:\n{listed}Repair or remove them, "
            "or leave them out with --skip-unreadable (in Python, skip_unreadable=True)."
        )


@contextmanager
def needs_extra(job: str, extra: str) -> Iterator[None]:
    """Turn a failed import of an optional dependency into the command that installs it."""
    try:
        yield
    except ImportError as error:
        raise CambiumError(f"{job} needs {error.name}: pip install 'cambium[{extra}]'") from error


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence that offers the known words closest to `word`, if any is close."""
    close = difflib.get_close_matches(word, list(known), n=2, cutoff=cutoff)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def some(items: Sequence[str], limit: int = 5) -> str:
    """List the first few items, and say how many were left out."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "x")) else "s")


def printable(text: str) -> str:
    """Escape the characters that would move the cursor or recolour the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
