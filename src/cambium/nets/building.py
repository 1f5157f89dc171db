"""Building a timm or torchvision model and loading its weights strictly."""

import sys
from collections.abc import Mapping
from typing import Any

import timm
import torch
import torchvision
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor

from cambium.errors import CambiumError, some
from cambium.nets import kernels
from cambium.nets.locating import TORCHVISION_PREFIX, Architecture, registered
from cambium.nets.net import Net
from cambium.nets.vit import ViT


class MismatchError(CambiumError):
    """The tensors' names or shapes are not those of the architecture."""


def build(architecture: Architecture, weights: Mapping[str, Tensor], size: int) -> Net:
    """Build the frozen net without its classifier, for inputs of this size."""
    model, classifier = headless(architecture)
    expected = model.state_dict()
    given = {name: tensor for name, tensor in weights.items() if name not in classifier}
    # Shapes are compared first: timm's converters would resample those that differ.
    if not _other_shapes(given, expected) and set(given) != set(expected):
        given = {k: v for k, v in _converted(given, model).items() if k not in classifier}
    require_match(given, expected, architecture.name)
    expected.update(given)  # This keeps the layers' version numbers, which MNASNet requires.
    model.load_state_dict(expected)
    if size != architecture.view.size and _has_fixed_size(model):
        if not hasattr(model, "set_input_size"):
            raise CambiumError(f"{architecture.name} takes only {architecture.view.size} pixels.")
        model.set_input_size(img_size=(size, size))
    return wrapped(model)


def wrapped(model: Any) -> Net:
    """Freeze a model, and wrap it as a `ViT` if it is a plain one or else as a `Net`."""
    net = ViT(model) if _is_plain_vit(model) else Net(_tuned(model))
    return net.requires_grad_(False).eval()


def headless(architecture: Architecture) -> tuple[Any, list[str]]:
    """Return the untrained model without its classifier, and the names of that one's tensors."""
    if architecture.name.startswith(TORCHVISION_PREFIX):
        return _torchvision_headless(registered(architecture.name)[0].name)
    model = _create(architecture)
    if not model.num_classes:  # self-supervised, but a checkpoint may have been given one
        model.reset_classifier(1)
    with_classifier = list(model.state_dict())
    model.reset_classifier(0)
    body = model.state_dict()
    return model, [name for name in with_classifier if name not in body]


def _torchvision_headless(name: str) -> tuple[Any, list[str]]:
    with torch.random.fork_rng(devices=[]):
        model = torchvision.models.get_model(name.removeprefix(TORCHVISION_PREFIX), weights=None)
    linear = [key for key, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    if not linear:
        raise CambiumError(f"{name} does not end in a linear layer.")
    model.set_submodule(linear[-1], torch.nn.Identity())
    return model, [f"{linear[-1]}.weight", f"{linear[-1]}.bias"]


def _create(architecture: Architecture) -> Any:
    base = architecture.name.partition(".")[0]
    if not timm.is_model(base):
        raise CambiumError(f"This version of timm ({timm.__version__}) has no {base!r}.")
    create = timm.models.model_entrypoint(base)
    arguments = dict(architecture.arguments)
    try:
        with torch.random.fork_rng(devices=[]):
            config = timm.models.get_pretrained_cfg(architecture.name)
            if create.__module__ == VisionTransformer.__module__:
                # Drawing weights that are about to be replaced would take half a second.
                arguments["weight_init"] = "skip"
                model = create(pretrained=False, pretrained_cfg=config, device="meta", **arguments)
                if not list(model.buffers()):  # a checkpoint may not have those
                    return model.to_empty(device="cpu")
            return create(pretrained=False, pretrained_cfg=config, **arguments)
    except Exception as error:  # the arguments may be a stranger's
        raise CambiumError(f"timm cannot build {architecture.name}: {error}") from error


def _converted(weights: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Rename a checkpoint's tensors from their authors' names, by timm's own converter."""
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    try:
        return convert(dict(weights), model) if convert else weights
    except Exception:  # not that format either; the caller lists the differences
        return weights


def _other_shapes(given: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    return [
        f"{name} is {tuple(given[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in expected.items()
        if name in given and given[name].shape != tensor.shape
    ]


def require_match(given: Mapping[str, Tensor], expected: Mapping[str, Tensor], name: str) -> None:
    """Refuse weights with tensors that are missing, unexpected or of another shape."""
    absent = [key for key in expected if key not in given]
    differences = {
        "wrong shape": _other_shapes(given, expected),
        "missing": [key for key in absent if not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in given if key not in expected],
    }
    if listed := [f"{kind}: {some(keys, 2)}" for kind, keys in differences.items() if keys]:
        raise MismatchError(f"The weights do not match {name}; {'; '.join(listed)}.")


def _has_fixed_size(model: Any) -> bool:
    declared = getattr(model, "pretrained_cfg", {}).get("fixed_input_size")
    return bool(declared) or isinstance(model, VisionTransformer)


def _is_plain_vit(model: Any) -> bool:
    return type(model) is VisionTransformer and all(
        type(block) is Block
        and type(block.attn) is Attention
        and getattr(block.attn, "gate", None) is None
        for block in model.blocks
    )


def _tuned(model: Any) -> Any:
    """Swap in the layers of `kernels`, and lay the filters out with their channels last."""
    faster: dict[type, type] = {
        torch.nn.Conv2d: kernels.Convolution,
        torch.nn.Linear: kernels.Linear,
    }
    for layer in model.modules():
        layer.__class__ = faster.get(type(layer), type(layer))
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return model
