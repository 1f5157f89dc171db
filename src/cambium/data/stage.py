"""What a method is given to learn."""

from dataclasses import dataclass

from cambium.data.images import ImageSet


@dataclass(frozen=True)
class Plan:
    """The totals of a benchmark. A model in service has none."""

    stages: int
    classes: int


@dataclass(frozen=True)
class Layout:
    """The shape of a stage, without its data: all that `Method.grow` may depend on."""

    index: int
    known: int
    """The number of classes before the stage. They keep the labels 0..known-1."""
    total: int
    """The number of classes after it."""
    plan: Plan | None = None

    @property
    def new(self) -> range:
        """The labels of the new classes; there may be none."""
        return range(self.known, self.total)


@dataclass(frozen=True, kw_only=True)
class Stage(Layout):
    images: ImageSet
    """Training images under the clean view. Known classes may recur."""

    @property
    def present(self) -> list[int]:
        return self.images.present

    @property
    def absent(self) -> list[int]:
        """The known classes without an image here."""
        return sorted({*range(self.total)} - {*self.present})
