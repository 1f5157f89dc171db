"""Opening a saved model. Nothing that it names is imported or run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from cambium.engine.core import Engine
from cambium.errors import CambiumError
from cambium.methods import registry
from cambium.methods.base import Method
from cambium.model import migrations
from cambium.model.core import Model
from cambium.model.ledger import Ledger, group_names
from cambium.model.options import Runtime
from cambium.model.record import Record
from cambium.nets.backbone import Backbone
from cambium.nets.description import Description
from cambium.nets.locating import is_local
from cambium.store import chunks, versions

Groups = Mapping[str, Sequence[chunks.Chunk]]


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
    features = (*group_names("ledger"), *group_names("holdout"))
    saved = versions.read(folder, version, without=() if ledger else features)
    record = record_of(saved.manifest, folder)
    runtime = Runtime.parse({"precision": record.precision, **options}, "load")
    kind = _method(record.method, method)
    engine = engine_for(record, saved.groups, runtime, weights)
    return _restore_version(folder, saved, kind, engine, record, ledger)


def reopen(folder: Path, like: Model) -> Model:
    """Opens a checkpoint of `like`, on the engine that is already running."""
    saved = versions.read(folder)
    record = record_of(saved.manifest, folder)
    return _restore_version(folder, saved, type(like.method), like.engine, record)


def record_of(manifest: versions.Manifest, folder: Path) -> Record:
    try:
        return Record.model_validate(migrations.current_record(manifest))
    except ValidationError as error:
        raise CambiumError(f"The model in {folder} is damaged: {error}") from error


def engine_for(
    record: Record, groups: Groups, runtime: Runtime, weights: str | os.PathLike[str] | None = None
) -> Engine:
    copied = chunks.join(groups["backbone"]) if "backbone" in groups else None
    return runtime.engine(_backbone(record.backbone, copied, weights), record.view, record.seed)


def restore(
    record: Record, groups: Groups, kind: type[Method], engine: Engine, with_ledger: bool = True
) -> Model:
    """Builds the model that gave this record and these tensors."""
    model = Model.on(engine, kind, record.settings, record.precision)
    model.plan = record.plan
    model.retired = record.retired
    model.read_options = record.read_options
    model.weights = groups.get("backbone")
    model.replay(record.classes, record.totals, chunks.join(groups["state"]))
    if with_ledger:
        ledger = Ledger.from_groups(groups, "ledger")
        origins, unlisted = frozenset(record.origins), frozenset(record.unlisted)
        model.ledger = replace(ledger, origins=origins, unlisted=unlisted)
        if "holdout" in groups:
            model.holdout = Ledger.from_groups(groups, "holdout")
        counted = len(model.holdout.counts(len(model.classes)))
        if list(model.photos.values()) != record.photos or counted != len(model.classes):
            raise ValueError("its photos do not add up")
    else:
        model.ledger = Ledger(unlisted=frozenset(record.origins + record.unlisted))
    model.calibration = record.calibration
    return model


def _restore_version(
    folder: Path,
    saved: versions.Version,
    kind: type[Method],
    engine: Engine,
    record: Record,
    with_ledger: bool = True,
) -> Model:
    try:
        model = restore(record, saved.groups, kind, engine, with_ledger)
    except (KeyError, ValueError, RuntimeError) as error:
        raise CambiumError(f"The model in {folder} is damaged: {error!r}") from error
    if saved.manifest.format < 3:
        migrations.strip_exemplars(model.method, engine.view)
    if with_ledger:
        model.ancestors = {saved.manifest.fingerprint}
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
