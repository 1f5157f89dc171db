"""Finding a net, and its linear head, among the tensors of a training checkpoint."""

import logging
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from cambium.errors import CambiumError, some
from cambium.nets.building import headless, require_match
from cambium.nets.locating import Architecture

log = logging.getLogger(__name__)

# DataParallel, torch.compile and activation checkpointing can wrap any submodule.
WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}
EMA = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)
# The state of a loss, a metric or a weight average takes no part in a prediction.
TRAINING_STATE = re.compile(
    r"loss|criteri|metric|(pos|class)_weights?$|(^|\.)(n_averaged|initted|step)$", re.IGNORECASE
)


class Classifier(NamedTuple):
    """A trained net with its linear head."""

    weights: dict[str, Tensor]
    """Under the architecture's own names, the head's included."""
    weight: Tensor
    """(outputs, width)."""
    bias: Tensor


class _Parts(NamedTuple):
    body: dict[str, Tensor]
    """The tensors that the headless architecture has, under its names."""
    inside: dict[str, Tensor]
    """The net's other tensors, such as its head."""
    outside: dict[str, Tensor]
    """The tensors of whatever wraps the net."""


def take_apart(architecture: Architecture, checkpoint: Mapping[str, Tensor]) -> Classifier:
    """Split a classifier into its backbone and its head.

    The head is whatever the architecture lacks, so it may lie beside the net or in a `Sequential`.
    """
    model, head_names = headless(architecture)
    expected = model.state_dict()
    parts = _find_net(checkpoint, expected)
    require_match(parts.body, expected, architecture.name)
    rest = [*parts.inside.items(), *parts.outside.items()]
    if not (head := _linear_layer(rest)):
        raise CambiumError(
            f"The classifier must be {architecture.name} with one linear layer as its head, but "
            f"beside that net it has {some([name for name, _ in rest], 6) or 'nothing'}."
        )
    body = {name: tensor.detach().cpu().clone() for name, tensor in parts.body.items()}
    weight, bias = (tensor.detach().cpu().float().clone() for tensor in head)
    return Classifier(body | dict(zip(head_names, (weight, bias), strict=False)), weight, bias)


def unwrap(architecture: Architecture, checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the net's own tensors under its own names, without whatever wrapped it."""
    model, head_names = headless(architecture)
    parts = _find_net(checkpoint, model.state_dict())
    # A `Sequential` that replaced the head has other names, below the head's own.
    head_modules = tuple(name.rpartition(".")[0] + "." for name in head_names)
    return parts.body | {
        name: tensor
        for name, tensor in parts.inside.items()
        if name in head_names or not name.startswith(head_modules)
    }


def _find_net(checkpoint: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> _Parts:
    """Sort a checkpoint's tensors into the net's body, its other tensors, and the rest."""
    net_names = {_plain(name): name for name in expected}
    tensors = {_plain(name): tensor for name, tensor in checkpoint.items()}
    required = [name for name in net_names if not name.endswith("num_batches_tracked")]
    prefix, other_copies = _net_prefix(tensors, required)
    parts = _Parts({}, {}, {})
    for name, tensor in tensors.items():
        short_name = name.removeprefix(prefix)
        is_inside = name.startswith(prefix)
        if is_inside and short_name in net_names:
            parts.body[net_names[short_name]] = tensor
        elif is_inside and not TRAINING_STATE.search(short_name):
            parts.inside[short_name] = tensor
        elif not (is_inside or name.startswith(other_copies) or TRAINING_STATE.search(name)):
            parts.outside[name] = tensor
    return parts


def _plain(name: str) -> str:
    """Drop the wrappers from a tensor's name, and update torchvision's former spellings."""
    name = ".".join(part for part in name.split(".") if part not in WRAPPERS)
    name = re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.", name)
    return re.sub(
        r"(encoder_layer_\d+\.mlp\.)linear_([12])\.",
        lambda match: match[1] + {"1": "0.", "2": "3."}[match[2]],
        name,
    )


def _net_prefix(tensors: Mapping[str, Tensor], required: list[str]) -> tuple[str, tuple[str, ...]]:
    """Return the prefix of the net, such as Lightning's `model.`, and those of unused copies.

    Of a net and its moving average, the average is taken, as timm does.
    """
    first = required[0]
    prefixes = [name.removesuffix(first) for name in tensors if f".{name}".endswith(f".{first}")]
    matches = {prefix: sum(prefix + name in tensors for name in required) for prefix in prefixes}
    copies = [prefix for prefix in prefixes if matches[prefix] == len(required)]
    if len(copies) < 2:  # Without a whole net, the closest match makes the clearest error.
        return max(prefixes, key=matches.__getitem__, default=""), ()
    # Each copy has its own branch, which may also hold its head: `ema.` of `ema.backbone.`.
    shared = os.path.commonprefix(copies).rfind(".") + 1  # noqa: RUF071 - These are not paths.
    branches = {copy: copy[: copy.find(".", shared) + 1 or shared] for copy in copies}
    averages = [copy for copy in copies if EMA.search(branches[copy], shared)]
    if len(averages) != 1:
        raise CambiumError(
            f"The checkpoint holds the net several times: under {some(list(map(repr, copies)))}. "
            "Save the one that you mean alone, with torch.save(net.state_dict(), FILE)."
        )
    log.warning("Using the checkpoint's averaged (EMA) weights, under %r.", averages[0])
    return averages[0], tuple(branches[copy] for copy in copies if copy != averages[0])


def _linear_layer(tensors: list[tuple[str, Tensor]]) -> tuple[Tensor, Tensor] | None:
    """Return the weight (outputs, width) and bias, if the tensors are just one linear layer."""
    matrices = [(name, tensor) for name, tensor in tensors if tensor.ndim >= 2]
    if len(matrices) != 1 or not matrices[0][0].endswith("weight"):
        return None
    weight_name, weight = matrices[0]
    bias = torch.zeros(len(weight))
    for name, tensor in tensors:
        if name == weight_name:
            continue
        if tensor.shape != bias.shape:
            return None
        if name == weight_name.removesuffix("weight") + "bias":
            bias = tensor
        elif not name.endswith(".weight"):  # A lone weight for each class is a loss's: `ce.weight`.
            return None
    return weight.flatten(1), bias
