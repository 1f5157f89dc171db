"""What a saved model says about itself, beside its tensors."""

from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt, model_validator

from cambium.data.read_options import ReadOptions
from cambium.data.stage import Layout, Plan
from cambium.data.view import View
from cambium.engine.hardware import Precision
from cambium.model.calibration import Calibration
from cambium.model.retired import Retired
from cambium.nets.description import Description


class Record(BaseModel):
    cambium: str
    """The release that wrote it."""
    method: str
    settings: dict[str, Any]
    backbone: Description
    view: View
    seed: NonNegativeInt
    precision: Precision
    """As it was asked for, so `auto` adapts to the machine that loads the model."""
    classes: list[str]
    photos: list[NonNegativeInt]
    """For each class."""
    totals: list[NonNegativeInt]
    """The number of classes after each stage."""
    plan: Plan | None
    retired: Retired
    calibration: Calibration
    origins: list[str]
    unlisted: list[str]
    """Both as in `Ledger`."""
    read_options: ReadOptions = ReadOptions()
    """The choices that its data has been read with."""

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        counts = {max([0, *self.totals]), len(self.classes), len(self.photos)}
        if self.totals != sorted(self.totals) or len(counts) > 1:
            raise ValueError("its stages do not add up to its classes")
        own = (self.backbone.size, self.backbone.architecture.view.channels)
        if (self.view.size, self.view.channels) != own:
            raise ValueError("its view does not fit its backbone")
        return self


def layouts(totals: list[int], plan: Plan | None) -> list[Layout]:
    pairs = zip([0, *totals], totals, strict=False)
    return [Layout(index, known, total, plan) for index, (known, total) in enumerate(pairs)]
