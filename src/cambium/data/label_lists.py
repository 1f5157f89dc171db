"""The names of a classifier's outputs, as people keep them: lists, mappings and files."""

import ast
import json
import logging
import re
from collections import Counter
from collections.abc import KeysView, Mapping, ValuesView
from numbers import Integral
from pathlib import Path
from typing import Any

from cambium.data import names
from cambium.data.label_text import SYNSET, is_name_heading, names_in_text
from cambium.errors import CambiumError, some
from cambium.store.documents import MIB, read_text

log = logging.getLogger(__name__)

# A list or dict in JSON or Python, perhaps assigned to a variable.
LITERAL = re.compile(r"""\s*(?:\w+\s*=\s*)?([\[{]\s*["'\d\[{].*[\]}])[\s;]*""", re.DOTALL)
PYTHON_LIMIT = 2 * MIB  # Python's parser needs some hundred times the size of its text.
# Where Hugging Face, timm, torchvision, Keras and Teachable Machine keep labels in a larger file.
LABEL_KEYS = (
    *("id2label", "label2id", "label_names", "class_to_idx", "idx_to_class", "class_indices"),
    *("class_names", "classes", "labels", "names"),
)
LONG_LIST = 100  # From here on a repeated name is a homonym, as in ImageNet, rather than a slip.


def read_label_list(path: Path, outputs: int | None = None) -> list[str]:
    """Read the class names from JSON, a Python literal, a table or lines of text.

    The number of `outputs` tells whether a first line such as `label` is a heading or a class.
    """
    text = read_text(path, "a list of labels", 16 * MIB)
    try:
        if literal := LITERAL.fullmatch(text):
            return in_output_order(_parse_literal(literal[1]))
        if path.suffix.lower() == ".json":
            return in_output_order(_parse_literal(text))
        labels = names_in_text(text)
        if len(labels) - 1 == outputs and is_name_heading(labels[0]):
            labels = labels[1:]
        return in_output_order(labels)
    except CambiumError as error:
        raise CambiumError(f"{path}: {error}") from None


def in_output_order(labels: Any) -> list[str]:
    """Return distinct class names from a list, or a mapping between names and output numbers."""
    if isinstance(labels, Mapping):
        nested = (labels[key] for key in LABEL_KEYS if isinstance(labels.get(key), Mapping | list))
        labels = next(nested, labels)
    if isinstance(labels, Mapping):
        labels = _ordered_by_number(labels)
    elif isinstance(labels, KeysView | ValuesView | range):
        labels = list(labels)
    elif hasattr(labels, "tolist"):  # An array, such as scikit-learn's `classes_`.
        labels = labels.tolist()
    if not isinstance(labels, list | tuple):
        raise CambiumError("Labels are a list of names, or a mapping of names and 0, 1, 2 and on.")
    names.require_few_enough(len(labels))
    return _made_distinct([_name(label) for label in labels])


def _parse_literal(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        fault = f"It is neither valid JSON ({error}) nor a Python list or dict"
    if len(text) > PYTHON_LIMIT:
        raise CambiumError(f"{fault} of up to {PYTHON_LIMIT // MIB} MiB.")
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise CambiumError(f"{fault}.") from None


def _ordered_by_number(mapping: Mapping[Any, Any]) -> list[Any]:
    """Order a mapping in either direction.

    Numbers from 1 are refused. They are usually folder names, which a loader sorts as text
    (1, 10, 2), so they do not give the order of the outputs.
    """
    directions = [list(mapping.items()), [(number, name) for name, number in mapping.items()]]
    if all(isinstance(value, Integral) for value in mapping.values()):
        directions.reverse()  # In Keras's {"1": 0, "0": 1}, the keys are the names.
    numbers = [str(number) for number in range(len(mapping))]
    for pairs in directions:
        by_number = {str(number): name for number, name in pairs}
        if by_number.keys() == set(numbers):
            return [by_number[number] for number in numbers]
    entries = some([f"{key!r}: {value!r}"[:40] for key, value in mapping.items()], 3)
    raise CambiumError(
        f"A mapping of labels must number the outputs 0 to {len(mapping) - 1}, each once, "
        f"but this one has {entries}."
    )


def _name(label: Any) -> str:
    match label:
        case [str(synset), str(name)] if SYNSET.fullmatch(synset):  # imagenet_class_index.json
            return names.checked(name)
        case str() | Integral():
            return names.checked(str(label))
    raise CambiumError(f"Each label must be a name or a whole number, not {repr(label)[:60]}.")


def _made_distinct(labels: list[str]) -> list[str]:
    """Add the output's number to the homonyms of a long list, and refuse any other repeat."""
    counts = Counter(map(names.key, labels))
    homonyms = [number for number, name in enumerate(labels) if counts[names.key(name)] > 1]
    if homonyms and len(labels) >= LONG_LIST and 2 * len(homonyms) < len(labels):
        for number in homonyms:
            labels[number] += f" ({number})"
        renamed = some([repr(labels[number]) for number in homonyms], 6)
        log.warning("Outputs that share a name now have their number after it: %s.", renamed)
    if repeated := [repr(name) for name, count in Counter(labels).items() if count > 1]:
        raise CambiumError(f"The labels have {some(repeated)} more than once.")
    names.require_distinct(labels)
    return labels
