"""What every layout's reader is given and returns, and how that becomes the caller's splits."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cambium.data import names
from cambium.data.images import ImageSet
from cambium.data.read_options import Purpose, ReadOptions, flag
from cambium.data.sources import Source
from cambium.data.splits import Split, Splits, tested_split
from cambium.errors import CambiumError, counted, some

SPLIT_USES: dict[Split, str] = {"train": "training", "val": "validation", "test": "testing"}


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
        """Whether labels are taken exactly as they are written."""
        if self.given.literal_labels is None:
            return bool(self.remembered.literal_labels)
        return self.given.literal_labels

    def allows_as_written(self, labels: Iterable[str]) -> bool:
        """Tell whether labels that look like lists are classes. New data may hold real lists."""
        if self.given.literal_labels is not None or not self.known_classes:
            return self.literal_labels
        return not self.known_classes.isdisjoint(labels)


@dataclass
class SplitExamples:
    """One split's images, and the label of each."""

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
    splits: dict[Split, SplitExamples] = field(default_factory=lambda: defaultdict(SplitExamples))
    class_order: Sequence[str] = ()
    """The order that the data gives its classes, if it gives one."""
    left_out: list[str] = field(default_factory=list)
    has_domains: bool = False
    """Whether each label is `domain/class`."""
    ready: Splits | None = None
    """In place of `splits`, the image sets of data that numbers its classes itself."""

    def add(self, split: Split, source: Source, label: str) -> None:
        self.splits[split].sources.append(source)
        self.splits[split].labels.append(label)

    def hold_out(self, marks: Mapping[str, Split]) -> None:
        """Move the images at these paths into the splits that a table gives them."""
        if not marks:
            return
        unmarked = self.splits
        self.splits = defaultdict(SplitExamples)
        for split, examples in unmarked.items():
            for source, label in zip(examples.sources, examples.labels, strict=True):
                self.add(marks.get(os.path.normpath(source.name), split), source, label)

    def leave_out(self, count: int, noun: str, reason: str, names: Iterable[str] = ()) -> None:
        """Note what is passed over, as in "3 photos without labels (a, b, c)"."""
        if count:
            listed = some(list(names), 3)
            phrase = f"{counted(count, noun)} {reason}".strip()
            self.left_out.append(f"{phrase} ({listed})" if listed else phrase)


def as_splits(reading: Reading, name: str, choices: Choices, purpose: Purpose) -> Splits:
    """Check a reading against the options and the purpose, and number its classes."""
    for option in choices.given.model_dump(exclude_none=True, exclude={"literal_labels"}):
        if option not in reading.options:
            raise CambiumError(
                f"{flag(option)} does not apply: {name} is read as {reading.layout}. Leave it out."
            )
    if reading.ready is not None:
        if purpose == "learn":
            reading.leave_out(len(reading.ready.test or ()), "photo", "for testing")
        return reading.ready

    tidy_labels(reading, choices)
    parts = {split: examples for split, examples in reading.splits.items() if examples.sources}
    if not parts:
        raise CambiumError(
            f"No labels were found in {name} ({reading.layout}).{_left_out(reading)}"
        )
    if "train" not in parts and purpose != "test":
        raise CambiumError(
            f"{name} has only test or validation data, and no training images: no train/ folder "
            "and no training rows. To learn it anyway, give that split's own folder or table, "
            f"or ignore a table's splits with {flag('split_column', 'none')}.{_left_out(reading)}"
        )
    tested = tested_split(parts)
    used = {"learn": ("train",), "test": (tested or "train",), "run": ("train", tested)}[purpose]
    for split, use in SPLIT_USES.items():
        if split in parts and split not in used:
            reading.leave_out(len(parts[split].sources), reading.noun, f"for {use}")
    sets = [_image_set(parts[each], reading) for each in ("train", tested) if each in parts]
    return Splits(sets[0], sets[-1] if tested else None)


def describe_reading(reading: Reading, name: str, splits: Splits, purpose: Purpose) -> str:
    """Say in one line what was found: the layout, classes, photos, and what is left out."""
    used = splits.test if purpose == "test" and splits.test is not None else splits.train
    classes = list(used.classes)
    if reading.has_domains:
        classes = sorted({each.partition(names.DOMAIN_SEPARATOR)[2] for each in classes})
    examples = ", ".join(each[:30] for each in classes[:3]) + (", ..." if len(classes) > 3 else "")
    amount = counted(len(used), reading.noun)
    if purpose == "run" and splits.test is not None:
        amount += f" for training and {len(splits.test)} for testing"
    line = (
        f"Read {name} as {reading.layout}: {counted(len(classes), 'class')} ({examples}), {amount}."
    )
    return line + _left_out(reading)


def _left_out(reading: Reading) -> str:
    return f" Left out: {'; '.join(reading.left_out)}." if reading.left_out else ""


def tidy_labels(reading: Reading, choices: Choices) -> None:
    """Drop the labels that stand for none, and give each number one spelling."""
    _drop_hidden_labels(reading)
    if not choices.literal_labels:
        _spell_numbers_alike(reading.splits.values())


def _drop_hidden_labels(reading: Reading) -> None:
    """Drop a test split whose labels are all -1, as competitions publish it."""
    known = set(reading.splits["train"].labels) if "train" in reading.splits else set()
    for split, examples in list(reading.splits.items()):
        if split != "train" and "-1" not in known and set(examples.labels) == {"-1"}:
            reading.leave_out(len(examples.labels), reading.noun, "with the hidden label -1")
            del reading.splits[split]


def _spell_numbers_alike(parts: Collection[SplitExamples]) -> None:
    """Read `1.0` as `1` where both occur. Leading zeros may matter, so they are refused."""
    tidied = {label: names.tidy(label) for examples in parts for label in set(examples.labels)}
    spellings = set(tidied.values())
    respelt = {}
    for label, spelling in tidied.items():
        digits, point, _ = spelling.partition(".")
        if point and names.whole_number(spelling) and digits in spellings:
            respelt[label] = digits
    for examples in parts:
        examples.labels = [respelt.get(label, label) for label in examples.labels]
    names.require_one_spelling(sorted(tidied[label] for label in tidied if label not in respelt))


def _image_set(examples: SplitExamples, reading: Reading) -> ImageSet:
    order = [*reading.class_order, *sorted(set(examples.labels))] if reading.class_order else None
    return ImageSet.from_names(examples.sources, examples.labels, order)
