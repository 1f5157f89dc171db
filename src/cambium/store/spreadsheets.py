"""CSV that a spreadsheet opens without running anything."""

import csv
import io
from collections.abc import Iterable


def as_csv(rows: Iterable[Iterable[str]]) -> str:
    """A cell that begins like a formula is preceded by an apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
