"""What a saved model says about itself, beside its tensors."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError, model_validator

from cambium.data import names
from cambium.data.read_options import ReadOptions
from cambium.data.stage import Plan
from cambium.data.view import View
from cambium.defaults import Precision
from cambium.errors import CambiumError
from cambium.model import migrations
from cambium.model.calibration import Calibration
from cambium.nets.locating import Description
from cambium.store.versions import Manifest


class Retired(BaseModel):
    """The names that a model no longer uses, and must not take up again unasked.

    Former names are held by their `names.key`.
    """

    model_config = ConfigDict(frozen=True)

    renamed: dict[str, str] = {}
    """The present name for each former one."""
    removed: list[str] = []

    @classmethod
    def joined(cls, parts: Sequence["Retired"]) -> Self:
        """Return the names that any of these has retired. The first part's renames count most."""
        renamed = {old: new for part in reversed(parts) for old, new in part.renamed.items()}
        return cls(renamed=renamed, removed=sorted({key for part in parts for key in part.removed}))

    def after_renaming(self, old: str, new: str) -> Self:
        renamed = {key: new if now == old else now for key, now in self.renamed.items()}
        renamed[names.key(old)] = new
        if renamed.get(names.key(new)) == new:  # it has returned to a former name
            del renamed[names.key(new)]
        return type(self)(renamed=renamed, removed=self.removed)

    def after_removing(self, classes: Iterable[str]) -> Self:
        """Return the names once these classes, and with them their former names, are gone."""
        gone = set(classes)
        former = {key for key, now in self.renamed.items() if now in gone}
        return type(self)(
            renamed={key: now for key, now in self.renamed.items() if key not in former},
            removed=sorted({*self.removed, *former, *map(names.key, gone)}),
        )

    def without(self, keys: set[str]) -> Self:
        return type(self)(
            renamed={key: now for key, now in self.renamed.items() if key not in keys},
            removed=[key for key in self.removed if key not in keys],
        )


class Record(BaseModel):
    """A saved version's method, backbone, classes and calibration. Reading it needs no torch."""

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

    @classmethod
    def of(cls, manifest: Manifest, folder: Path) -> Self:
        """Return the record of a version in this folder, whatever its format."""
        try:
            return cls.model_validate(migrations.current_record(manifest))
        except ValidationError as error:
            raise CambiumError(f"The model in {folder} is damaged: {error}") from error

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        counts = {max([0, *self.totals]), len(self.classes), len(self.photos)}
        if self.totals != sorted(self.totals) or len(counts) > 1:
            raise ValueError("its stages do not add up to its classes")
        own = (self.backbone.size, self.backbone.architecture.view.channels)
        if (self.view.size, self.view.channels) != own:
            raise ValueError("its view does not fit its backbone")
        return self
