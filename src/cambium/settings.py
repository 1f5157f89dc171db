"""Typed, documented settings: declared once, for `--set`, recipes, the docs and checkpoints."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from cambium.errors import CambiumError, suggestion


class Settings(BaseModel):
    """The string under a field is its documentation."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], owner: str) -> Self:
        """Validate what a user gave to `owner`, naming every fault."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = [cls._explain(fault, owner) for fault in error.errors()]
            raise CambiumError(" ".join(dict.fromkeys(faults))) from None

    @classmethod
    def describe(cls, name: str) -> str:
        """Return a field's description, which a subclass that changes only its default inherits."""
        declared = (getattr(parent, "model_fields", {}).get(name) for parent in cls.__mro__)
        return next((field.description for field in declared if field and field.description), "")

    def replace(self, **changes: Any) -> Self:
        return self.model_validate(self.model_dump() | changes)

    @classmethod
    def _explain(cls, fault: Any, owner: str) -> str:
        message = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            return f"{owner}: {message}."
        name = str(fault["loc"][0])
        if name not in cls.model_fields:
            known = f" It has: {', '.join(cls.model_fields) or 'none'}."
            return f"{owner} has no setting {name!r}.{suggestion(name, cls.model_fields) or known}"
        if fault["type"] == "missing":
            return f"{owner} needs the setting {name!r}."
        return f"{owner}: {name} = {fault['input']!r}: {message[0].lower()}{message[1:]}."
