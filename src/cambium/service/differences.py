"""What keeps two models, or a model and a request, from being the same kind of model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cambium.data import names
from cambium.data.stage import Plan
from cambium.heads.graft import GraftHead
from cambium.model.model import Model
from cambium.model.options import ModelOptions
from cambium.nets.backbone import Backbone
from cambium.nets.locating import Description


def between(first: Model, second: Model) -> list[str]:
    """Return the differences that make their features or their sums incomparable."""
    if first.method.name != second.method.name:
        return [f"method ({first.method.name} and {second.method.name})"]
    one, other = first.engine, second.engine
    return _backbones(one.backbone.description, other.backbone.description) or [
        *_fields(
            "view",
            one.view.completed_by(other.view).identity(),
            other.view.completed_by(one.view).identity(),
        ),
        *_fields("setting", *(model.method.settings.model_dump() for model in (first, second))),
    ]


def from_import(model: Model, imported: Model) -> list[str]:
    """Return what `between` does, or the classifier's outputs that now have another label."""
    ours, theirs = model.method.feature_head, imported.method.feature_head
    if (different := between(model, imported)) or not isinstance(ours, GraftHead):
        return different
    assert isinstance(theirs, GraftHead)
    rows = dict(zip(map(names.key, model.classes), ours.trained.tensors["weight"], strict=True))

    def agrees(name: str, row: Tensor) -> bool:
        keys = (names.key(name), names.key(model.retired.renamed.get(names.key(name), name)))
        same = any(key in rows and rows[key].equal(row) for key in keys)
        return same or keys[0] in model.retired.removed

    pairs = zip(imported.classes, theirs.trained.tensors["weight"], strict=True)
    return [f"the label {name!r}" for name, row in pairs if not agrees(name, row)]


def from_request(model: Model, options: ModelOptions, plan: tuple[int, int] | None) -> list[str]:
    """Return where the given options differ from the model. The others are the model's own."""
    engine = model.engine
    given = options.model_fields_set
    backbone = engine.backbone.description
    name = options.backbone if "backbone" in given else backbone.architecture.name
    if name not in (backbone.architecture.name, backbone.hub_name) or (
        options.weights and not backbone.hub_name
    ):
        asked = Backbone.open(name, options.weights, backbone.size).description
        if different := _backbones(backbone, asked):
            return different
    view = engine.view
    if options.preprocess:
        view = options.view_for(backbone.architecture.view, "backbone").at_size(backbone.size)
    view = options.adjusted(view).completed_by(engine.view)
    settings = model.method.settings
    wanted = settings.parse(settings.model_dump() | options.settings, model.method.name)
    return [
        *_fields("view", engine.view.model_dump(), view.model_dump()),
        *_fields("setting", settings.model_dump(), wanted.model_dump()),
        *(
            [f"seed ({engine.seed} and {options.seed})"]
            if "seed" in given and options.seed != engine.seed
            else []
        ),
        *([f"plan ({model.plan} and {Plan(*plan)})"] if plan and Plan(*plan) != model.plan else []),
    ]


def _backbones(first: Description, second: Description) -> list[str]:
    one, other = first.architecture, second.architecture
    same_net = one.name.partition(".")[0] == other.name.partition(".")[0]
    if same_net and first.fingerprint == second.fingerprint:
        return _fields("backbone's argument", one.arguments, other.arguments)
    if one.name != other.name:
        return [f"backbone ({one.name} and {other.name})"]
    return [f"backbone weights ({first.fingerprint[:8]} and {second.fingerprint[:8]})"]


def _fields(kind: str, first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    return [
        f"{kind} {key} ({first.get(key)} and {second.get(key)})"
        for key in {**first, **second}
        if first.get(key) != second.get(key)
    ]
