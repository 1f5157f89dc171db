"""Turning what a reader found into the splits that a caller uses, and one line that says so."""

from cambium.data import names
from cambium.data.images import ImageSet
from cambium.data.layouts.base import Choices, Examples, Reading, counted_things
from cambium.data.read_options import Purpose, flag
from cambium.data.splits import Split, Splits, for_testing
from cambium.errors import CambiumError, counted

USES: dict[Split, str] = {"train": "training", "val": "validation", "test": "testing"}


def as_splits(reading: Reading, name: str, choices: Choices, purpose: Purpose) -> Splits:
    """Check a reading against the options and the purpose, and number its classes."""
    require_options_apply(reading, name, choices)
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
    held_out: Split | None = for_testing({split: split for split in parts})
    train = _image_set(parts["train"], reading) if "train" in parts else None
    test = _image_set(parts[held_out], reading) if held_out else None

    if purpose == "learn" or held_out is None:
        used = {"train"}
    else:
        used = {held_out} if purpose == "test" else {"train", held_out}
    for split, use in USES.items():
        if split in parts and split not in used:
            reading.leave_out(len(parts[split].sources), reading.noun, f"for {use}")
    first = train or test
    assert first is not None
    return Splits(first, test)


def require_options_apply(reading: Reading, name: str, choices: Choices) -> None:
    for option in choices.given.model_dump(exclude_none=True, exclude={"literal_labels"}):
        if option not in reading.options:
            raise CambiumError(
                f"{flag(option)} does not apply: {name} is read as {reading.layout}. Leave it out."
            )


def describe(reading: Reading, name: str, splits: Splits, purpose: Purpose) -> str:
    """Say in one line what was found: the layout, classes, photos, and what is left out."""
    used = splits.test if purpose == "test" and splits.test is not None else splits.train
    classes = list(used.classes)
    if reading.has_domains:
        classes = sorted({each.partition(names.DOMAIN_SEPARATOR)[2] for each in classes})
    examples = ", ".join(each[:30] for each in classes[:3]) + (", ..." if len(classes) > 3 else "")
    amount = counted_things(len(used), reading.noun)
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
        _spell_numbers_alike(list(reading.splits.values()))


def _drop_hidden_labels(reading: Reading) -> None:
    """Competitions give every test image the label -1, which no training image has."""
    known = set(reading.splits["train"].labels) if "train" in reading.splits else set()
    for split, examples in list(reading.splits.items()):
        if split != "train" and "-1" not in known and set(examples.labels) == {"-1"}:
            reading.leave_out(len(examples.labels), reading.noun, "with the hidden label -1")
            del reading.splits[split]


def _spell_numbers_alike(parts: list[Examples]) -> None:
    """Read `1.0` as `1` where both occur. Leading zeros may matter, so they are refused."""
    labels = {label: names.tidy(label) for examples in parts for label in set(examples.labels)}
    spellings = set(labels.values())
    whole = {
        label: tidied.partition(".")[0]
        for label, tidied in labels.items()
        if "." in tidied and names.whole_number(tidied) and tidied.partition(".")[0] in spellings
    }
    for examples in parts if whole else ():
        examples.labels = [whole.get(label, label) for label in examples.labels]
    names.require_one_spelling(sorted(labels[label] for label in labels if label not in whole))


def _image_set(examples: Examples, reading: Reading) -> ImageSet:
    order = [*reading.class_order, *sorted(set(examples.labels))] if reading.class_order else None
    return ImageSet.from_names(examples.sources, examples.labels, order)
