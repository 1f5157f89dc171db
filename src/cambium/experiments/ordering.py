"""Which classes or domains arrive when."""

import logging
import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from cambium.data import names
from cambium.errors import CambiumError, suggestion

log = logging.getLogger(__name__)

MOST_STAGES = 5000  # a result has two tables of stages by stages
MOST_ACCURACIES = 16_000_000  # and each class's accuracy after each stage


def pilot_order(classes: Sequence[str], seed: int) -> list[str]:
    """NumPy's legacy generator, as in iCaRL, PyCIL and PILOT."""
    return [classes[index] for index in np.random.RandomState(seed).permutation(len(classes))]


def explicit_order(
    classes: Sequence[str], wanted: Sequence[str | int], kind: str = "class"
) -> list[str]:
    """Numbers are positions in `classes`, unless they are names."""
    known = {names.key(name): name for name in classes}
    keys = [names.key(str(entry)) for entry in wanted]
    if all(key.isdecimal() and key not in known for key in keys):
        known = {str(index): name for index, name in enumerate(classes)}
    seen = set()
    for entry, key in zip(wanted, keys, strict=True):
        if key not in known:
            hint = suggestion(key, classes)
            raise CambiumError(f"The {kind} order has {entry!r}, which the data lacks.{hint}")
        if key in seen:
            raise CambiumError(f"The {kind} order has {entry!r} twice.")
        seen.add(key)
    if len(keys) < len(classes):
        log.warning(
            "The %s order leaves out %d of %d.", kind, len(classes) - len(keys), len(classes)
        )
    return [known[key] for key in keys]


def stage_sizes(
    classes: int, first: int | None, increment: int | None, explicit: Sequence[int] | None = None
) -> list[int]:
    """A remainder forms a smaller last stage."""
    sizes = list(explicit or _even_sizes(classes, first, increment))
    if sum(sizes) != classes:
        raise CambiumError(f"The stage sizes add up to {sum(sizes)}, not {classes} classes.")
    if len(sizes) > MOST_STAGES:
        raise CambiumError(f"{len(sizes):,} stages are more than the limit of {MOST_STAGES:,}.")
    if (accuracies := sum(accumulate(sizes))) > MOST_ACCURACIES:
        raise CambiumError(
            f"{len(sizes):,} stages would record {accuracies:,} accuracies of classes, more than "
            f"the limit of {MOST_ACCURACIES:,}. Choose larger stages."
        )
    return sizes


def _even_sizes(classes: int, first: int | None, increment: int | None) -> list[int]:
    if first and first > classes:
        raise CambiumError(f"The first stage cannot have {first} classes: there are {classes}.")
    increment = increment or first or max(2, math.ceil(classes / 10))
    first = min(first or increment, classes)
    return [first, *(min(increment, classes - done) for done in range(first, classes, increment))]
