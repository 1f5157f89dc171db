"""CSV that a spreadsheet opens without running anything."""

import csv
import io
from collections.abc import Iterable


def as_csv(rows: Iterable[Iterable[str | float | None]]) -> str:
    """Text that begins like a formula is preceded by an apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _as_text(cell: str | float | None) -> str | float | None:
    risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if risky else cell
