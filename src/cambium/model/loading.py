"""Opening a saved model. Nothing that it names is imported or run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from cambium.errors import CambiumError
from cambium.methods import registry
from cambium.methods.base import Method
from cambium.model.core import Model
from cambium.model.options import Runtime
from cambium.model.record import Record
from cambium.nets.backbone import Backbone, Description
from cambium.nets.locating import is_local
from cambium.store import versions


def load(
    folder: str | os.PathLike[str],
    *,
    method: str | type[Method] | None = None,
    version: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Model:
    """Opens the newest version unless one is named. The options are the fields of `Runtime`.

    `method` is needed for a method that is not installed, and `weights` stands in for the hub.
    """
    record, groups = _read(Path(folder), version)
    runtime = Runtime.parse({"precision": record.precision, **options}, "load")
    kind = _method(record.method, method)
    backbone = _backbone(record.backbone, groups.get("backbone"), weights)
    engine = runtime.engine(backbone, record.view, record.seed)
    return Model.restore(record, groups.get("state", {}), kind, engine)


def reopen(folder: Path, like: Model) -> Model:
    """A checkpoint of `like`, on the engine that is already running."""
    record, groups = _read(folder)
    return Model.restore(record, groups.get("state", {}), type(like.method), like.engine)


def _read(folder: Path, version: int | None = None) -> tuple[Record, versions.Groups]:
    content, groups = versions.read(folder, version)
    try:
        record = Record.model_validate(content)
        if record.totals != sorted(record.totals) or max([0, *record.totals]) != len(
            record.classes
        ):
            raise ValueError("its stages do not add up to its classes")
    except (ValidationError, ValueError) as error:
        raise CambiumError(f"The model in {folder} is damaged: {error}") from error
    return record, groups


def _method(saved: str, given: str | type[Method] | None) -> type[Method]:
    if given is not None:
        kind = registry.resolve(given)
        if kind.name != saved:
            raise CambiumError(f"The model was learnt with {saved}, not {kind.name}.")
        return kind
    try:
        return registry.by_name(saved)
    except CambiumError:
        raise CambiumError(
            f"The model was learnt with {saved!r}, which is not installed. "
            'Give its class: load(folder, method="file.py:Class").'
        ) from None


def _backbone(
    saved: Description, copied: Mapping[str, Tensor] | None, weights: str | os.PathLike[str] | None
) -> Backbone:
    if copied is not None:
        backbone = Backbone.from_weights(saved.architecture, copied, saved.size)
    elif saved.hub_name is None or is_local(saved.hub_name):
        raise CambiumError(
            "The model is damaged: it has neither weights nor their name on the hub."
        )
    elif weights:
        from cambium.nets.building import read_weights

        given = read_weights(Path(weights))
        backbone = Backbone.from_weights(saved.architecture, given, saved.size, saved.hub_name)
    else:
        backbone = Backbone.open(saved.hub_name, size=saved.size)
    if backbone.description.fingerprint != saved.fingerprint:
        raise CambiumError(
            f"These weights of {backbone.name} are not those that the model was learnt on. "
            "Give the original file: load(folder, weights=...)."
        )
    return backbone
