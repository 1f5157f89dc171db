"""A lazy, labelled set of images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from cambium.data import names
from cambium.data.sources import Source
from cambium.data.view import View
from cambium.errors import CambiumError, some


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images, their labels and the view to see them through. No pixels are held."""

    sources: Sequence[Source]
    labels: np.ndarray
    """int64 (N,), indices into `classes`; -1 where there is no label."""
    classes: tuple[str, ...]
    view: View = field(default_factory=View)

    @classmethod
    def from_names(
        cls, sources: Sequence[Source], labels: Sequence[str], order: Iterable[str] | None = None
    ) -> Self:
        """Classes follow `order`, or are sorted by name. Those without an image are left out."""
        names.require_few_enough(len(distinct := set(labels)))
        tidied = {label: names.checked(label) for label in distinct}
        listed = sorted(tidied) if order is None else order
        classes = tuple(dict.fromkeys(tidied[name] for name in listed if name in tidied))
        names.require_distinct(classes)
        rows = {name: row for row, name in enumerate(classes)}
        return cls(sources, np.array([rows[tidied[label]] for label in labels], np.int64), classes)

    @classmethod
    def unlabelled(cls, sources: Sequence[Source]) -> Self:
        return cls(sources, np.full(len(sources), -1, np.int64), ())

    def __len__(self) -> int:
        return len(self.sources)

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images, {len(self.present)} classes)"

    def __add__(self, other: "ImageSet") -> Self:
        """Both sets, through this one's view. One class list must begin with the other."""
        fewer, more = sorted((self.classes, other.classes), key=len)
        if more[: len(fewer)] != fewer:
            raise ValueError("Image sets that number their classes differently cannot be added.")
        labels = np.concatenate([self.labels, other.labels])
        return replace(self, sources=[*self.sources, *other.sources], labels=labels, classes=more)

    @property
    def ids(self) -> list[bytes]:
        return [source.id for source in self.sources]

    @property
    def present(self) -> list[int]:
        """The labels that occur, ascending."""
        return [label for label in np.unique(self.labels).tolist() if label >= 0]

    def subset(self, rows: ArrayLike | slice) -> Self:
        """The images at these positions, or where this mask is true."""
        if not isinstance(rows, slice):
            rows = np.asarray(rows) if np.size(rows) else np.empty(0, np.int64)
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows
            sources = [self.sources[row] for row in rows.tolist()]
            return type(self)(sources, self.labels[rows], self.classes, self.view)
        return type(self)(self.sources[rows], self.labels[rows], self.classes, self.view)

    def of_classes(self, labels: Iterable[int]) -> Self:
        return self.subset(np.isin(self.labels, list(labels)))

    def with_view(self, view: View) -> Self:
        return replace(self, view=view)

    def augmented(self, **changes: Any) -> Self:
        """The same images under random crops and flips, and any further changes to the view."""
        return self.with_view(self.view.replace(augmented=True, **changes))

    def numbered_as(self, classes: Sequence[str]) -> Self:
        """Labels matched by name to another class list, which must hold every present class."""
        rows = {names.key(name): row for row, name in enumerate(classes)}
        mapping = np.array([rows.get(names.key(name), -1) for name in self.classes], np.int64)
        if missing := [repr(self.classes[label]) for label in self.present if mapping[label] < 0]:
            raise CambiumError(f"No training image has the class {some(missing)}.")
        return replace(self, labels=mapping[self.labels], classes=tuple(classes))
