"""A model that starts from the user's own trained classifier."""

import contextlib
import copy
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cambium.data.label_lists import in_output_order, read_label_list
from cambium.data.view import View
from cambium.errors import CambiumError, counted, some
from cambium.heads.graft import GraftHead
from cambium.methods.base import registry
from cambium.methods.graft import Graft
from cambium.model.model import Model
from cambium.model.options import ModelOptions
from cambium.nets.backbone import Backbone
from cambium.nets.checkpoints import read_weights
from cambium.nets.classifiers import Classifier, take_apart
from cambium.nets.locating import (
    HUB_PREFIX,
    Architecture,
    locate_backbone,
    read_config,
    registered,
    view_of,
)

log = logging.getLogger(__name__)

NEEDS_ARCHITECTURE = (
    "Give the classifier's architecture: --backbone resnet50 for timm's, or "
    "--backbone torchvision:resnet50 (in Python, backbone=...)."
)


def from_classifier(classifier: Any, labels: Any = None, **options: Any) -> Model:
    """Import a trained classifier as a model that predicts the same and can learn more.

    The preprocessing that it assumes is logged as a warning, which Python prints by default.

    Args:
        classifier: A timm or torchvision module with a linear head, its checkpoint, a folder
            that timm saved, or `hf-hub:owner/repository[@revision]`.
        labels: The names of its outputs, as a list, a mapping or a file. A timm config's own
            are the default.
        **options: Those of `Model`. `backbone` names the architecture, and `image_size`,
            `whole_frame` and `view` give your own preprocessing.

    Returns:
        A model with the `graft` method and one class for each output.

    Example:
        ```python
        model = cambium.from_classifier("pets.pth", ["cat", "dog"], backbone="resnet18")
        ```
    """
    if registry.resolve(options.pop("method", Graft)) is not Graft or "weights" in options:
        raise CambiumError("An imported classifier is its own weights, and its method is graft.")
    # Rounding to bf16, reduced JPEGs and colour profiles would move its predictions.
    chosen = ModelOptions.parse({"precision": "fp32", **options}, "A model")
    chosen = chosen.replace(view={"reduce_jpegs": False, "colour_profiles": False} | chosen.view)
    architecture, checkpoint, config = _open(classifier, options.get("backbone"))
    view = _view(chosen, architecture, config)
    architecture, parts = _take_apart(architecture, checkpoint, view.size)
    classes = _classes(config.get("label_names") if labels is None else labels, len(parts.weight))
    weight, bias = _row_per_class(parts, classes)
    backbone = Backbone.from_weights(architecture, parts.weights, view.size)
    if weight.shape[1] != backbone.width:
        raise CambiumError(
            f"The head reads {weight.shape[1]} features, but the net gives {backbone.width}."
        )
    if isinstance(classifier, nn.Module):
        _require_same_outputs(classifier, backbone, parts)
    model = Model.from_engine(
        chosen.engine(backbone, view, chosen.seed), Graft, chosen.settings, chosen.precision
    )
    model.add_classes(classes)
    head = model.method.feature_head
    assert isinstance(head, GraftHead)
    head.import_linear(weight, bias)
    log.warning(
        "Assumed preprocessing: %s. If the classifier was tested with another, import it anew "
        "with --image-size, --whole-frame or --view (in Python, image_size, whole_frame, view).",
        _as_transforms(view),
    )
    return model


def _open(
    classifier: Any, name: str | None
) -> tuple[Architecture, Mapping[str, Tensor], dict[str, Any]]:
    """Return the architecture, the tensors, and timm's `pretrained_cfg` if there is one."""
    if isinstance(classifier, nn.Module):
        config = getattr(classifier, "pretrained_cfg", {})
        name = name or ".".join(filter(None, map(config.get, ("architecture", "tag"))))
        if not name:
            raise CambiumError(NEEDS_ARCHITECTURE)
        return registered(name)[0], classifier.state_dict(), dict(config)
    path = Path(classifier)
    if not path.exists() and not os.fspath(classifier).startswith(HUB_PREFIX):
        raise CambiumError(f"There is no classifier at {path}.")
    if name is None and path.is_file() and not path.with_name("config.json").is_file():
        raise CambiumError(NEEDS_ARCHITECTURE)
    if name and path.is_file():
        return locate_backbone(name, path)[0], read_weights(path), {}
    architecture, file = locate_backbone(
        os.path.abspath(path) if path.exists() else str(classifier), None
    )
    config = {}
    if file.with_name("config.json").is_file():
        architecture, config = read_config(file.parent)
    return architecture, read_weights(file), config


def _view(chosen: ModelOptions, architecture: Architecture, config: Mapping[str, Any]) -> View:
    """Return the classifier's own view, changed as the user asked."""
    if not config:
        return chosen.adjusted(chosen.named_view("backbone") or architecture.view)
    channels, height, width = config["input_size"]
    if channels != 3:
        raise CambiumError(f"The classifier takes {counted(channels, 'channel')}, not RGB images.")
    has_own_framing = chosen.preprocess or chosen.image_size or chosen.whole_frame
    if not has_own_framing and (height != width or config.get("crop_mode") == "border"):
        framing = "pads images" if height == width else f"takes {width} by {height} pixels"
        raise CambiumError(
            f"The classifier {framing}, but Cambium crops or squeezes them to a square, so its "
            "predictions would change. To accept that, give --image-size or --whole-frame."
        )
    return chosen.adjusted(chosen.named_view("backbone") or view_of(config))


def _as_transforms(view: View) -> str:
    """Describe a view by torchvision's transforms, which users can compare with their own."""
    sides = (view.resize, view.resize) if view.squash else view.resize
    steps = [f"Resize({sides}, {view.interpolation})"]
    if not view.squash or view.resize != view.inside:
        steps.append(f"CenterCrop({view.inside})")
    if view.border:
        steps.append(f"Pad({view.border})")
    steps.append("ToTensor()")
    if any(view.mean) or view.std != (1, 1, 1):
        steps.append(f"Normalize(mean={list(view.mean)}, std={list(view.std)})")
    return ", ".join(steps)


def _take_apart(
    architecture: Architecture, checkpoint: Mapping[str, Tensor], size: int
) -> tuple[Architecture, Classifier]:
    """Split a checkpoint into net and head, with position embeddings for `size` if need be."""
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


def _classes(labels: Any, outputs: int) -> list[str]:
    if isinstance(labels, str | os.PathLike):
        return read_label_list(Path(labels), max(outputs, 2))  # One sigmoid output has two labels.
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
