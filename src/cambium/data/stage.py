"""A stage of learning: its shape, its images, and the plan of the whole run."""

from dataclasses import dataclass

from cambium.data.images import ImageSet


@dataclass(frozen=True)
class Plan:
    """The totals of a benchmark. A model in service has none."""

    stages: int
    classes: int


@dataclass(frozen=True)
class Layout:
    """The shape of a stage, without its data: all that `Method.grow` may depend on.

    Args:
        index: The stage's position, from 0.
        known: The number of classes before the stage. They keep the labels 0 to `known - 1`.
        total: The number of classes after it.
        plan: The totals of the whole run, if they are known.

    Example:
        ```python
        def grow(self, layout):
            self.head.grow(layout.total)
        ```
    """

    index: int
    known: int
    total: int
    plan: Plan | None = None

    @property
    def new(self) -> range:
        """The labels of the new classes; there may be none."""
        return range(self.known, self.total)


@dataclass(frozen=True, kw_only=True)
class Stage(Layout):
    """What `Method.learn` is given: the fields of a `Layout`, and the images.

    Args:
        images: The training images, under the clean view. Known classes may recur.

    Example:
        ```python
        def learn(self, stage):
            Trainer(self.engine, self, self.settings).fit(self.loss, stage.images.augmented())
        ```
    """

    images: ImageSet

    @property
    def present(self) -> list[int]:
        """The labels of the classes that have an image here."""
        return self.images.present

    @property
    def absent(self) -> list[int]:
        """The known classes without an image here."""
        return sorted({*range(self.total)} - {*self.present})
