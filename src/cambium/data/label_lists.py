"""The names of a classifier's outputs, as people keep them."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cambium.data import names
from cambium.errors import CambiumError, some
from cambium.store.documents import MIB, read_text

HEADING = re.compile(r"([^\W\d]\w*)?[,;\t]")  # counts only above numbered rows
NUMBERED = re.compile(r"(\d{1,9})\s*[,;:\s]\s*(\S.*)")


def read_label_list(path: Path) -> list[str]:
    """JSON, or text with a name on each line, which may follow the output's number."""
    text = read_text(path, "a list of labels", 16 * MIB)
    if path.suffix.lower() == ".json":
        try:
            return in_output_order(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise CambiumError(f"{path} is not valid JSON: {error}.") from None
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    rows = lines[1:] if lines and HEADING.match(lines[0]) else lines
    numbered = {int(m[1]): m[2] for row in rows if (m := NUMBERED.fullmatch(row))}
    counted = sorted(numbered) in (list(range(len(rows))), list(range(1, len(rows) + 1)))
    return in_output_order([numbered[number] for number in sorted(numbered)] if counted else lines)


def in_output_order(labels: Any) -> list[str]:
    """A list of names, or a mapping between names and output numbers in either direction."""
    if isinstance(labels, Mapping):
        if all(isinstance(number, int) for number in labels.values()):
            labels = {number: name for name, number in labels.items()}
        by_number = {str(number): name for number, name in labels.items()}
        labels = [by_number.get(str(number)) for number in range(len(by_number))]
    if not isinstance(labels, list | tuple) or not all(isinstance(n, str | int) for n in labels):
        raise CambiumError("Labels are a list of names, or a mapping of names and 0, 1, 2 and on.")
    found = [names.checked(str(name)) for name in labels]
    if twice := [repr(name) for name, count in Counter(found).items() if count > 1]:
        raise CambiumError(f"The labels have {some(twice)} more than once.")
    names.require_distinct(found)
    return found
