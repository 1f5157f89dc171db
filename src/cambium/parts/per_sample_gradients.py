"""Per-sample gradients, from one backward pass for the whole batch.

A parameter enters a net in a product, y = W a, or entry by entry, as a bias or a scale does. Given
δ = ∂/∂y, an example's gradient is Σ δ aᵀ or Σ δ ⊙ a over its tokens or positions.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cambium.nets import onednn

# Of single examples' gradients at a time. On a CPU they then stay in the cache.
CPU_VALUES, GPU_VALUES = 2**19, 2**26

Total = Callable[[Tensor, int], Tensor]
"""From δ and a power p to Σ |gradient|^p over the examples."""


@dataclass(frozen=True)
class ParameterUse:
    """One operation that a parameter entered."""

    name: str
    output: Tensor
    total: Total


class PerSampleGradients(TorchFunctionMode):
    """A context that records how these parameters are used on a batch of so many examples."""

    def __init__(self, parameters: Mapping[str, Tensor], examples: int) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._examples = examples
        self._has_unknown_use = False
        self.uses: list[ParameterUse] = []

    @property
    def understood(self) -> bool:
        """Whether each was used once, in a known way, with the examples along the first axis."""
        names = {use.name for use in self.uses}
        return not self._has_unknown_use and len(names) == len(self.uses)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [*args, *kwargs.values()]
        given += [each for group in given if isinstance(group, list | tuple) for each in group]
        if not (watched := [value for value in given if id(value) in self._names]):
            return function(*args, **kwargs)
        y = function(*args, **kwargs)
        before = len(self.uses)
        if isinstance(y, Tensor) and y.requires_grad and y.shape[:1] == (self._examples,):
            for parameter, total in _totals(function, args, kwargs, y).items():
                if name := self._names.get(id(parameter)):
                    self.uses.append(ParameterUse(name, y, total))
        if len(self.uses) - before == len(watched):
            return y.clone()  # the net may change it in place
        results = y if isinstance(y, list | tuple) else [y]
        self._has_unknown_use |= any(isinstance(r, Tensor) and r.requires_grad for r in results)
        return y


def _totals(function: Any, args: Any, kwargs: Any, y: Tensor) -> dict[Any, Total]:
    """Return each parameter's `Total`, if the function is a known one."""
    x = args[0]
    channels = (*y.shape[1:2], *[1] * (y.ndim - 2))
    if function is F.linear and len(args) == 3 and y.ndim > 1:
        rows = partial(torch.reshape, shape=(len(y), -1, y.shape[-1]))
        inputs = x.detach().reshape(len(x), -1, x.shape[-1])
        return {
            args[1]: lambda delta, power: _products(rows(delta), inputs, power),
            args[2]: partial(_entries, y.shape[-1:], None),
        }
    if function is F.conv2d and len(args) == 7 and args[6] == 1 and not isinstance(args[4], str):
        patches = partial(F.unfold, x.detach(), args[1].shape[2:], args[5], args[4], args[3])
        return {
            args[1]: lambda delta, power: _products(delta.flatten(2).mT, patches().mT, power),
            args[2]: partial(_entries, channels, None),
        }
    if function in (F.layer_norm, F.group_norm, F.batch_norm) and not kwargs.get("training"):
        with torch.no_grad():
            normalised = function(*args, **kwargs | {"weight": None, "bias": None})
        shape = args[1] if function is F.layer_norm else channels
        return {
            kwargs["weight"]: partial(_entries, shape, normalised),
            kwargs["bias"]: partial(_entries, shape, None),
        }
    if function is Tensor.expand and x.ndim == y.ndim and len(x) == 1:
        return {x: partial(_entries, x.shape[1:], None)}
    if function in (Tensor.add, Tensor.mul) and not kwargs and isinstance(args[1], Tensor):
        factor = x.detach() if function is Tensor.mul else None
        shape = (*[1] * (y.ndim - args[1].ndim), *args[1].shape)
        return {args[1]: partial(_entries, shape[1:], factor)} if shape[0] == 1 else {}
    return {}


def raised(values: Tensor, power: int) -> Tensor:
    """Return |values|^power, for the powers 1 and 2."""
    return values.abs() if power == 1 else values.square()


def _entries(shape: Any, factor: Tensor | None, delta: Tensor, power: int) -> Tensor:
    """Sum |gradient|^power over the examples, for a parameter that acts entry by entry."""
    each = delta.float() if factor is None else delta.float() * factor
    ones = [1] * (each.ndim - 1 - len(shape))
    return raised(each.sum_to_size(len(each), *ones, *shape), power).sum(0)


def _products(deltas: Tensor, inputs: Tensor, power: int) -> Tensor:
    """Sum |Σ δ aᵀ|^power over the examples. Both tensors are (examples, positions, features)."""
    inputs = inputs.to(deltas.dtype)
    if deltas.shape[1] == 1:  # Σ |δ aᵀ|^p = (|δ|^p)ᵀ |a|^p
        return onednn.product(raised(deltas[:, 0], power).T, raised(inputs[:, 0], power))
    shape = (deltas.shape[2], inputs.shape[2])
    count = (CPU_VALUES if deltas.is_cpu else GPU_VALUES) // math.prod(shape)
    count = min(max(1, count), len(deltas))
    totals, spare = deltas.new_zeros(2, count, *shape, dtype=torch.float32)
    for delta, a in zip(deltas.split(count), inputs.split(count), strict=True):
        each = spare[: len(a)].copy_(delta.mT @ a)
        if power == 1:
            totals[: len(a)].add_(each.abs_())
        else:
            totals[: len(a)].addcmul_(each, each)
    return totals.sum(0)
