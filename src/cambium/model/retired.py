"""Names that a model no longer uses, and must not take up again unasked."""

from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel, ConfigDict

from cambium.data import names


class Retired(BaseModel):
    """Former names are held by their `names.key`."""

    model_config = ConfigDict(frozen=True)

    renamed: dict[str, str] = {}
    """The present name for each former one."""
    removed: list[str] = []

    def after_renaming(self, old: str, new: str) -> Self:
        renamed = {key: new if now == old else now for key, now in self.renamed.items()}
        renamed[names.key(old)] = new
        if renamed.get(names.key(new)) == new:  # it has returned to a former name
            del renamed[names.key(new)]
        return type(self)(renamed=renamed, removed=self.removed)

    def after_removing(self, classes: Iterable[str]) -> Self:
        """A class's former names go with it."""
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
