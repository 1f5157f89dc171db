"""A trained classifier's checkpoint, taken apart into a backbone and a linear head."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from cambium.errors import CambiumError, some
from cambium.nets.building import headless, require_match
from cambium.nets.locating import Architecture


class Classifier(NamedTuple):
    weights: dict[str, Tensor]
    """Under the architecture's own names, the head's included."""
    weight: Tensor
    """(outputs, width)."""
    bias: Tensor


def take_apart(architecture: Architecture, checkpoint: Mapping[str, Tensor]) -> Classifier:
    """The head is whatever the architecture lacks, so it may sit in a `Sequential` of its own."""
    model, head_names = headless(architecture)
    expected = model.state_dict()
    if not set(checkpoint) & set(expected):  # a wrapper's attribute, such as Lightning's `model.`
        first = next(iter(expected))
        wrapper = next((k.removesuffix(first) for k in checkpoint if k.endswith(f".{first}")), "")
        checkpoint = {name.removeprefix(wrapper): t for name, t in checkpoint.items()}
    body = {name: t.detach().cpu().clone() for name, t in checkpoint.items() if name in expected}
    require_match(body, expected, architecture.name)
    rest = {name: t.detach().cpu().float() for name, t in checkpoint.items() if name not in body}
    layer = next(iter(rest), "").rpartition(".")[0]
    weight = rest.get(f"{layer}.weight", torch.empty(0))
    if weight.ndim < 2 or set(rest) - {f"{layer}.weight", f"{layer}.bias"}:
        raise CambiumError(
            f"The classifier must be {architecture.name} with one linear layer as its head, but "
            f"beside that net it has {some(list(rest), 6) or 'nothing'}."
        )
    weight = weight.flatten(1).clone()
    bias = rest.get(f"{layer}.bias", torch.zeros(len(weight))).clone()
    return Classifier(body | dict(zip(head_names, (weight, bias), strict=False)), weight, bias)
