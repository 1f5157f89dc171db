"""Opening a saved model. Nothing that it names is imported or run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from cambium.engine.core import Engine
from cambium.errors import CambiumError
from cambium.methods import registry
from cambium.methods.base import Method
from cambium.model.core import Model
from cambium.model.ledger import GROUPS, Ledger
from cambium.model.options import Runtime
from cambium.model.record import Record
from cambium.nets.backbone import Backbone
from cambium.nets.description import Description
from cambium.nets.locating import is_local
from cambium.store import chunks, versions


def load(
    folder: str | os.PathLike[str],
    *,
    method: str | type[Method] | None = None,
    version: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    ledger: bool = True,
    **options: Any,
) -> Model:
    """Opens the newest version unless one is named. The options are the fields of `Runtime`.

    `method` is needed for a method that is not installed, and `weights` stands in for the hub.
    Without its `ledger` a model predicts the same, but no longer knows its photos.
    """
    folder = Path(folder)
    saved = versions.read(folder, version, without=() if ledger else GROUPS)
    record = record_of(saved.manifest, folder)
    runtime = Runtime.parse({"precision": record.precision, **options}, "load")
    kind = _method(record.method, method)
    copied = chunks.join(saved.groups["backbone"]) if "backbone" in saved.groups else None
    engine = runtime.engine(_backbone(record.backbone, copied, weights), record.view, record.seed)
    return _restore(folder, saved, kind, engine, record, ledger)


def reopen(folder: Path, like: Model) -> Model:
    """A checkpoint of `like`, on the engine that is already running."""
    saved = versions.read(folder)
    return _restore(
        folder, saved, type(like.method), like.engine, record_of(saved.manifest, folder)
    )


def record_of(manifest: versions.Manifest, folder: Path) -> Record:
    try:
        return Record.model_validate(manifest.record)
    except ValidationError as error:
        raise CambiumError(f"The model in {folder} is damaged: {error}") from error


def _restore(
    folder: Path,
    saved: versions.Version,
    kind: type[Method],
    engine: Engine,
    record: Record,
    with_ledger: bool = True,
) -> Model:
    model = Model.on(engine, kind, record.settings, record.precision)
    model.plan, model.retired, model.weights = (
        record.plan,
        record.retired,
        saved.groups.get("backbone"),
    )
    try:
        model.replay(record.classes, record.totals, chunks.join(saved.groups["state"]))
        if with_ledger:
            model.ledger = Ledger.from_groups(saved.groups, record.origins, record.unlisted)
            model.ancestors = {saved.manifest.fingerprint}
            if list(model.photos.values()) != record.photos or len(model.ledger.ids) != len(
                model.ledger
            ):
                raise ValueError("its photos do not add up")
        else:
            model.ledger = Ledger(unlisted=frozenset(record.origins + record.unlisted))
    except (KeyError, ValueError, RuntimeError) as error:
        raise CambiumError(f"The model in {folder} is damaged: {error!r}") from error
    model.calibration = record.calibration
    return model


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
            "Give its class: --method file.py:Class (in Python, method=...)."
        ) from None


def _backbone(
    saved: Description, copied: Mapping[str, Tensor] | None, weights: str | os.PathLike[str] | None
) -> Backbone:
    if copied is not None:
        backbone = Backbone.from_weights(saved.architecture, copied, saved.size, saved.hub_name)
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
            "Give the original file: --weights FILE (in Python, weights=...)."
        )
    return backbone
