"""`ImageSet`: labelled images, which are decoded only when they are used."""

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
    """Images with their labels, and the view through which a net sees them.

    It holds no pixels and never changes, so subsets are cheap. `read_pair` makes one.

    Args:
        sources: Where each image is kept.
        labels: int64 (N,), indices into `classes`, or -1 where there is no label.
        classes: The names of the classes. Some may have no image in this set.
        view: The preprocessing.

    Example:
        ```python
        for label in images.present:
            print(images.classes[label], len(images.of_classes([label])))
        both = (images + images.subset([0, 1])).augmented()
        ```
    """

    sources: Sequence[Source]
    labels: np.ndarray
    classes: tuple[str, ...]
    view: View = field(default_factory=View)

    @classmethod
    def from_names(
        cls, sources: Sequence[Source], labels: Sequence[str], order: Iterable[str] | None = None
    ) -> Self:
        """Make a set from the name of each image's class.

        Args:
            sources: The images.
            labels: A class name for each image.
            order: The order of the classes, which is otherwise by name.

        Returns:
            A set whose classes are the names that have an image.
        """
        distinct = set(labels)
        names.require_few_enough(len(distinct))
        tidied = {label: names.checked(label) for label in distinct}
        listed = sorted(tidied) if order is None else order
        classes = tuple(dict.fromkeys(tidied[name] for name in listed if name in tidied))
        names.require_distinct(classes)
        rows = {name: row for row, name in enumerate(classes)}
        return cls(sources, np.array([rows[tidied[label]] for label in labels], np.int64), classes)

    @classmethod
    def unlabelled(cls, sources: Sequence[Source]) -> Self:
        """Make a set of images without labels."""
        return cls(sources, np.full(len(sources), -1, np.int64), ())

    def __len__(self) -> int:
        return len(self.sources)

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images, {len(self.present)} classes)"

    def __add__(self, other: "ImageSet") -> Self:
        """Join two sets under this one's view. One's classes must begin with the other's."""
        fewer, more = sorted((self.classes, other.classes), key=len)
        if more[: len(fewer)] != fewer:
            raise ValueError("Image sets that number their classes differently cannot be added.")
        labels = np.concatenate([self.labels, other.labels])
        return replace(self, sources=[*self.sources, *other.sources], labels=labels, classes=more)

    @property
    def ids(self) -> list[bytes]:
        """A hash of each image's file, which is read if that has not happened yet."""
        return [source.id for source in self.sources]

    @property
    def present(self) -> list[int]:
        """The labels that occur, in ascending order."""
        return [label for label in np.unique(self.labels).tolist() if label >= 0]

    def subset(self, rows: ArrayLike | slice) -> Self:
        """Choose images by position.

        Args:
            rows: Positions, a slice, or a boolean mask.

        Returns:
            Those images, with the same classes and view.
        """
        if isinstance(rows, slice):
            sources = self.sources[rows]
        else:
            rows = np.asarray(rows) if np.size(rows) else np.empty(0, np.int64)
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows
            sources = [self.sources[row] for row in rows.tolist()]
        return type(self)(sources, self.labels[rows], self.classes, self.view)

    def of_classes(self, labels: Iterable[int]) -> Self:
        """Choose images by label.

        Args:
            labels: Indices into `classes`.

        Returns:
            The images with these labels, in their order and numbered as before.
        """
        return self.subset(np.isin(self.labels, list(labels)))

    def with_view(self, view: View) -> Self:
        """Return the same images under another view."""
        return replace(self, view=view)

    def augmented(self, **changes: Any) -> Self:
        """Switch on random crops and flips.

        Args:
            **changes: Further fields of the `View` to change, such as `flip=False`.

        Returns:
            The same images under the training view.
        """
        return self.with_view(self.view.replace(augmented=True, **changes))

    def numbered_as(self, classes: Sequence[str]) -> Self:
        """Renumber the labels by another list of classes, which must name every present one."""
        rows = {names.key(name): row for row, name in enumerate(classes)}
        mapping = np.array([rows.get(names.key(name), -1) for name in self.classes], np.int64)
        if missing := [repr(self.classes[label]) for label in self.present if mapping[label] < 0]:
            raise CambiumError(f"No training image has the class {some(missing)}.")
        return replace(self, labels=mapping[self.labels], classes=tuple(classes))
