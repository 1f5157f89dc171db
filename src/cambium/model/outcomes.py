"""What a model's calls return."""

from dataclasses import dataclass, field

from cambium.model.intake import Move


@dataclass(frozen=True)
class Prediction:
    label: str | None
    """The best class. It is None only for an unknown image, and only if a rate was asked for."""
    confidence: float
    """The probability of the best class. It is low for an image that is unlike every class."""
    top: list[tuple[str, float]] = field(repr=False)
    """The best classes and their probabilities, even for an unknown image."""
    path: str = field(repr=False, compare=False)
    """The file, or the image's position in the request."""
    unknown: bool | None = None
    """Whether the image is unlike every class; None if the model is not calibrated."""


@dataclass(frozen=True)
class Update:
    new_classes: list[str]
    added: dict[str, int]
    """For each class, the photos that it gained, relabelled ones included."""
    relabelled: list[Move]
    already_learnt: int
    emptied: list[str]
    """Classes that are gone, because all their photos were relabelled."""
    skipped: list[str]
    """A line on each unreadable image that was left out."""
    notes: list[str]
    """On photos that were left out for other reasons, and on names."""

    @property
    def images(self) -> int:
        return sum(self.added.values())


@dataclass(frozen=True)
class Removal:
    classes: list[str]
    photos: int
    not_learnt: list[str]
    """Photos that were asked for, but which the ledger does not hold."""
