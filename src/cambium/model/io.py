"""Opening a saved or pickled model. Nothing that a saved model names is imported or run."""

import os
import sys
from pathlib import Path
from typing import Any

from cambium import plugins
from cambium.engine.core import Engine
from cambium.errors import CambiumError
from cambium.methods.base import registry
from cambium.methods.base.method import Method
from cambium.model.ledger import group_names
from cambium.model.model import Groups, Model
from cambium.model.options import Runtime
from cambium.model.record import Record
from cambium.nets.backbone import Backbone
from cambium.nets.locating import Description, is_local
from cambium.store import versions
from cambium.tensors import TensorChunk, join_chunks


def load(
    folder: str | os.PathLike[str],
    *,
    method: str | type[Method] | None = None,
    version: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    ledger: bool = True,
    **options: Any,
) -> Model:
    """Open a saved model.

    Args:
        folder: The model's folder.
        method: Its method as `file.py:Class` or a class, if that is not installed.
        version: The version to open; by default the newest.
        weights: A copy of the backbone's weights, in place of those on the hub.
        ledger: Without its ledger a model predicts the same, but no longer knows its photos.
        **options: The fields of `Runtime`, such as `device`.

    Returns:
        The model, which continues exactly as the saved one would have.

    Example:
        ```python
        model = cambium.load("animals", device="cpu")
        ```
    """
    folder = Path(folder)
    without = () if ledger else (*group_names("ledger"), *group_names("holdout"))
    saved = versions.read_version(folder, TensorChunk, version, without)
    record = Record.of(saved.manifest, folder)
    runtime = Runtime.parse({"precision": record.precision, **options}, "load")
    method_class = _method_class(record.method, method)
    backbone = _backbone(record.backbone, saved.groups, weights)
    engine = runtime.engine(backbone, record.view, record.seed)
    return _restored(folder, saved, record, method_class, engine)


def reopen(folder: Path, like: Model) -> Model:
    """Open a checkpoint of `like`, on the engine that is already running."""
    saved = versions.read_version(folder, TensorChunk)
    record = Record.of(saved.manifest, folder)
    return _restored(folder, saved, record, type(like.method), like.engine)


def pickled(model: Model, ancestors: set[str]) -> tuple[Any, ...]:
    """Return what `Model.__reduce__` does: a function that rebuilds it, and its arguments."""
    engine = model.engine
    runtime = Runtime(
        device=str(engine.device),
        precision=model.precision,
        workers=engine.workers,
        micro_batch=engine.micro_batch,
        cache=engine.validator.on_disk,
        progress=engine.progress,
    )
    method_class = type(model.method)
    method: str | type[Method] = method_class
    if method_class.__module__.startswith(plugins.PREFIX):  # no import would find such a module
        method = f"{sys.modules[method_class.__module__].__file__}:{method_class.__name__}"
    return _unpickled, (model.record(), model.groups(), method, runtime, ancestors)


def _unpickled(
    record: Record,
    groups: Groups,
    method: str | type[Method],
    runtime: Runtime,
    ancestors: set[str],
) -> Model:
    engine = runtime.engine(_backbone(record.backbone, groups), record.view, record.seed)
    return Model.restore(record, groups, registry.resolve(method), engine, ancestors)


def _restored(
    folder: Path,
    saved: versions.Version[TensorChunk],
    record: Record,
    method_class: type[Method],
    engine: Engine,
) -> Model:
    manifest = saved.manifest
    # A model without its ledger must not replace the version that has it.
    ancestors = [manifest.fingerprint] if saved.groups.keys() == manifest.chunks.keys() else []
    try:
        if "ledger" not in manifest.chunks:
            raise KeyError("ledger")
        return Model.restore(record, saved.groups, method_class, engine, ancestors, manifest.format)
    except (KeyError, ValueError, RuntimeError) as error:
        raise CambiumError(f"The model in {folder} is damaged: {error!r}") from error


def _method_class(saved: str, given: str | type[Method] | None) -> type[Method]:
    if given is not None:
        method_class = registry.resolve(given)
        if method_class.name != saved:
            raise CambiumError(f"The model was learnt with {saved}, not {method_class.name}.")
        return method_class
    try:
        return registry.by_name(saved)
    except CambiumError:
        raise CambiumError(
            f"The model was learnt with {saved!r}, which is not installed. "
            "Give its class: --method file.py:Class (in Python, method=...)."
        ) from None


def _backbone(
    saved: Description, groups: Groups, weights: str | os.PathLike[str] | None = None
) -> Backbone:
    """Open the backbone from the model's own copy of its weights, a given file, or the hub."""
    if "backbone" in groups:
        tensors = join_chunks(groups["backbone"])
        backbone = Backbone.from_weights(saved.architecture, tensors, saved.size, saved.hub_name)
    elif saved.hub_name is None or is_local(saved.hub_name):
        raise CambiumError(
            "The model is damaged: it has neither weights nor their name on the hub."
        )
    elif weights:
        from cambium.nets.checkpoints import read_weights

        given = read_weights(Path(weights))
        backbone = Backbone.from_weights(saved.architecture, given, saved.size, saved.hub_name)
    else:
        backbone = Backbone.open(saved.hub_name, size=saved.size)
        built = backbone.description.architecture
        if (built.name, built.arguments) != (saved.architecture.name, saved.architecture.arguments):
            # The hub's config reads otherwise than when the model was made.
            backbone = Backbone.from_weights(
                saved.architecture, backbone.weights(), saved.size, saved.hub_name
            )
    if backbone.description.fingerprint != saved.fingerprint:
        raise CambiumError(
            f"These weights of {backbone.name} are not those that the model was learnt on. "
            "Give the original file: --weights FILE (in Python, weights=...)."
        )
    return backbone
