"""A model that starts from the user's own trained classifier."""

import contextlib
import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cambium.data.label_lists import in_output_order, read_label_list
from cambium.errors import CambiumError, some
from cambium.methods import registry
from cambium.methods.graft import Graft
from cambium.model import Model
from cambium.model.options import ModelOptions
from cambium.nets.backbone import Backbone
from cambium.nets.building import read_weights
from cambium.nets.classifiers import Classifier, take_apart
from cambium.nets.locating import HUB_PREFIX, Architecture, locate, registered, view_of
from cambium.store.documents import read_json

NEEDS_ARCHITECTURE = (
    "Give the classifier's architecture: --backbone resnet50 for timm's, or "
    "--backbone torchvision:resnet50 (in Python, backbone=...)."
)


def from_classifier(classifier: Any, labels: Any = None, **options: Any) -> Model:
    """A model that predicts as the classifier does, and can learn more.

    `classifier` is a timm or torchvision module with a linear head, its checkpoint, or a folder
    that timm saved. `labels` names its outputs: a list, a mapping or a file. The options are
    those of `Model`; `backbone` names the architecture, and `view` any preprocessing of one's own.
    """
    if registry.resolve(options.pop("method", Graft)) is not Graft or "weights" in options:
        raise CambiumError("An imported classifier is its own weights, and its method is graft.")
    # Rounding to bf16 and reduced JPEGs would move its predictions.
    chosen = ModelOptions.parse({"precision": "fp32", **options}, "A model")
    chosen = chosen.replace(view={"reduce_jpegs": False} | chosen.view)
    architecture, checkpoint, config = _open(classifier, options.get("backbone"))
    classes = _classes(labels, config)
    own = getattr(classifier, "pretrained_cfg", None)
    view = chosen.named_view("backbone") or (view_of(own) if own else architecture.view)
    view = chosen.adjusted(view)
    architecture, parts = _take_apart(architecture, checkpoint, view.size)
    weight, bias = _row_per_class(parts, classes)
    backbone = Backbone.from_weights(architecture, parts.weights, view.size)
    if weight.shape[1] != backbone.width:
        raise CambiumError(
            f"The head reads {weight.shape[1]} features, but the net gives {backbone.width}."
        )
    if isinstance(classifier, nn.Module):
        _require_same_outputs(classifier, backbone, parts)
    model = Model.on(
        chosen.engine(backbone, view, chosen.seed), Graft, chosen.settings, chosen.precision
    )
    model.make_room(classes)
    assert isinstance(model.method, Graft)
    model.method.take(weight, bias)
    return model


def _open(
    classifier: Any, name: str | None
) -> tuple[Architecture, Mapping[str, Tensor], Path | None]:
    """The architecture, the tensors, and timm's config file if there is one."""
    if isinstance(classifier, nn.Module):
        config = getattr(classifier, "pretrained_cfg", {})
        name = name or ".".join(filter(None, map(config.get, ("architecture", "tag"))))
        if not name:
            raise CambiumError(NEEDS_ARCHITECTURE)
        return registered(name)[0], classifier.state_dict(), None
    path = Path(classifier)
    if not path.exists() and not os.fspath(classifier).startswith(HUB_PREFIX):
        raise CambiumError(f"There is no classifier at {path}.")
    if name is None and path.is_file() and not path.with_name("config.json").is_file():
        raise CambiumError(NEEDS_ARCHITECTURE)
    if name and not path.is_dir():
        architecture, file = locate(name, path)
    else:
        architecture, file = locate(
            os.path.abspath(path) if path.exists() else os.fspath(classifier), None
        )
    return (
        architecture,
        read_weights(file),
        None if name and path.is_file() else file.with_name("config.json"),
    )


def _take_apart(
    architecture: Architecture, checkpoint: Mapping[str, Tensor], size: int
) -> tuple[Architecture, Classifier]:
    """A transformer that was trained at another size has position embeddings for that size."""
    try:
        return architecture, take_apart(architecture, checkpoint)
    except CambiumError:
        if size != architecture.view.size:
            arguments, view = (
                architecture.arguments | {"img_size": size},
                architecture.view.at_size(size),
            )
            resized = Architecture(name=architecture.name, arguments=arguments, view=view)
            with contextlib.suppress(CambiumError):
                return resized, take_apart(resized, checkpoint)
        raise


def _classes(labels: Any, config: Path | None) -> list[str]:
    if isinstance(labels, str | os.PathLike):
        return read_label_list(Path(labels))
    if labels is None and config and config.is_file():
        labels = read_json(config).get("label_names")
    if labels is None:
        raise CambiumError(
            "Give the names of the classifier's outputs, in their order: --labels FILE, with a "
            "name on each line."
        )
    return in_output_order(labels)


def _row_per_class(parts: Classifier, classes: list[str]) -> tuple[Tensor, Tensor]:
    weight, bias = parts.weight, parts.bias
    if not (weight.isfinite().all() and bias.isfinite().all()):
        raise CambiumError("The classifier's head has values that are not finite.")
    if len(weight) == 1 and len(classes) == 2:  # sigmoid(z) = softmax(-z / 2, z / 2)[1]
        return torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    if len(weight) != len(classes) or len(classes) < 2:
        raise CambiumError(
            f"The classifier has {len(weight)} outputs, and there are {len(classes)} labels: "
            f"{some(classes)}. It takes one for each, and two for a single sigmoid output."
        )
    return weight, bias


@torch.no_grad()
def _require_same_outputs(classifier: nn.Module, backbone: Backbone, parts: Classifier) -> None:
    size = backbone.description.size
    pixels = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    theirs = copy.deepcopy(classifier).cpu().float().eval()(pixels)
    ours = backbone.net(pixels) @ parts.weight.T + parts.bias
    if theirs.shape != ours.shape or (theirs - ours).abs().max() > 1e-3 * (1 + ours.abs().max()):
        raise CambiumError(
            f"The classifier does not compute what {backbone.name} does with its weights. "
            "It must be that net and one linear layer, with no softmax after it."
        )
