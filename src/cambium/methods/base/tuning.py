"""The defaults that fit a published method to a pre-trained net and to few images."""

from typing import Any, Literal

from pydantic import model_validator

from cambium.data.images import ImageSet
from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.errors import UnsuitableError
from cambium.parts.exemplars import Encode
from cambium.parts.head_init import ImprintableHead, first_of_each_class, imprint
from cambium.settings import Settings

IMAGES_FOR_A_MEAN = 100

AS_PUBLISHED: dict[str, Any] = {
    "head_start": "random",
    "scale_batch_size": False,
    "scale_epochs": False,
}
"""Turns these defaults off, as recipes, PILOT's configs and nets from scratch do."""


class Tuning(Settings):
    """Settings of every method that trains a head. List it before `Training` among the bases."""

    head_start: Literal["means", "random"] = "means"
    """A new class's row of the head starts at the mean of its features, or at random."""
    scale_batch_size: bool = True
    scale_epochs: bool = True

    @model_validator(mode="before")
    @classmethod
    def _keep_given_numbers(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Leave a batch size or a number of epochs that the user gives unscaled, unless asked."""
        unscaled = {}
        if "batch_size" in values:
            unscaled["scale_batch_size"] = False
        if any(name.endswith("epochs") for name in values):
            unscaled["scale_epochs"] = False
        return unscaled | values

    def starts_at_means(self, engine: Engine) -> bool:
        """Tell whether new rows may start at their means before a whole stage is trained.

        They may not while a benchmark scores online, where no label may be used before its batch.
        """
        return self.head_start == "means" and not engine.is_scored_online

    def start_rows(
        self, head: ImprintableHead, images: ImageSet, known: int, encode: Encode
    ) -> None:
        """Start the head's rows from `known` on as `head_start` says. They are random already."""
        if self.head_start == "random":
            return
        sample = first_of_each_class(images, IMAGES_FOR_A_MEAN, start=known)
        if len(sample):
            imprint(head, encode(sample), sample.labels, old=range(known))


def require_learnable(method: str, stage: Stage, starts_at_means: bool) -> None:
    """Decline a stage from which a softmax over the stage's own classes would learn nothing.

    The cross-entropy of a single class is always 0. Only a new row that starts at the class's
    mean can then learn it.
    """
    if len(stage.present) > 1 or (stage.new and starts_at_means):
        return
    name = stage.images.classes[stage.present[0]]
    raise UnsuitableError(
        f"{method} would learn nothing from a stage that has only the class {name!r}, because it "
        "trains the classes of a stage against each other. Give it two or more classes at a time, "
        "or take a method that can learn one, such as whitened-cosine (the default) or icarl."
    )
