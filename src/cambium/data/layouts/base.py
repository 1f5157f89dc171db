"""What every layout's reader is given, and what it returns."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cambium.data.read_options import ReadOptions
from cambium.data.sources import Source
from cambium.data.splits import Split
from cambium.errors import counted, some


@dataclass(frozen=True)
class Choices:
    """What the user and the model have said about how to read the data."""

    given: ReadOptions = field(default_factory=ReadOptions)
    """These must fit the data."""
    remembered: ReadOptions = field(default_factory=ReadOptions)
    """These count only where they fit."""
    known_classes: frozenset[str] = frozenset()

    @property
    def literal_labels(self) -> bool:
        if self.given.literal_labels is None:
            return bool(self.remembered.literal_labels)
        return self.given.literal_labels

    def allows_as_written(self, labels: Iterable[str]) -> bool:
        """Tell whether labels that look like lists are classes. New data may hold real lists."""
        if self.given.literal_labels is not None or not self.known_classes:
            return self.literal_labels
        return not self.known_classes.isdisjoint(labels)


@dataclass
class Examples:
    sources: list[Source] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)


@dataclass
class Reading:
    """The labelled images that a reader found, and what it passed over."""

    layout: str
    """A phrase for the user, such as "class folders"."""
    options: Collection[str] = ()
    """The fields of `ReadOptions` that apply to this layout."""
    noun: str = "photo"
    splits: dict[Split, Examples] = field(default_factory=lambda: defaultdict(Examples))
    class_order: Sequence[str] = ()
    """The order that the data gives its classes, if it gives one."""
    left_out: list[str] = field(default_factory=list)
    has_domains: bool = False
    """Whether each label is `domain/class`."""

    def add(self, split: Split, source: Source, label: str) -> None:
        self.splits[split].sources.append(source)
        self.splits[split].labels.append(label)

    def hold_out(self, marks: Mapping[str, Split]) -> None:
        """Move the images at these paths into the splits that a table gives them."""
        if not marks:
            return
        unmarked = self.splits
        self.splits = defaultdict(Examples)
        for split, examples in unmarked.items():
            for source, label in zip(examples.sources, examples.labels, strict=True):
                self.add(marks.get(os.path.normpath(source.name), split), source, label)

    def leave_out(self, count: int, noun: str, reason: str, names: Iterable[str] = ()) -> None:
        if count:
            listed = some(list(names), 3)
            phrase = f"{counted_things(count, noun)} {reason}".strip()
            self.left_out.append(f"{phrase} ({listed})" if listed else phrase)


def counted_things(count: int, noun: str) -> str:
    return f"{count} boxes" if noun == "box" and count != 1 else counted(count, noun)
