"""What a saved model says about itself, beside its tensors."""

from typing import Any

from pydantic import BaseModel, NonNegativeInt

from cambium.data.stage import Layout, Plan
from cambium.data.view import View
from cambium.engine.hardware import Precision
from cambium.nets.backbone import Description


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
    totals: list[NonNegativeInt]
    """The number of classes after each stage."""
    plan: Plan | None


def layouts(totals: list[int], plan: Plan | None) -> list[Layout]:
    pairs = zip([0, *totals], totals, strict=False)
    return [Layout(index, known, total, plan) for index, (known, total) in enumerate(pairs)]
