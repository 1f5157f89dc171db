"""Matrix products through oneDNN, which on x86 CPUs is the fastest that torch has.

The operators are private to torch. Each is tried once on a known answer, and where it is missing or
has changed, callers take torch's public path.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

PACKED_ROWS = 1024  # the number of tokens that oneDNN lays the weights out for
LEAST_PRODUCT = 2**22  # multiplications that repay its preparing for their shape
MOST_PADDED = 2**21  # values in a factor: copies of larger ones cost more than they save


@cache
def has_onednn() -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and bool(torch.backends.mkldnn.is_available())


def packed_linear(x: Tensor, layer: nn.Linear, dtype: torch.dtype, gelu: bool) -> Tensor:
    """Apply a linear layer with its packed weight, and then the exact GELU if asked to."""
    if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *layer.parameters())):
        y = _Linear.apply(x.to(dtype), layer.weight, layer.bias, _packed(layer, dtype))
        return F.gelu(y) if gelu else y
    return _packed(layer, dtype).forward(x.to(dtype), layer.bias, gelu)


def convolution(x: Tensor, layer: nn.Conv2d, dtype: torch.dtype) -> Tensor:
    """Convolve without a gradient. The weights are laid out for the first input that they meet."""
    geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
    current = _packing_stamp(layer.weight, dtype)
    cached = _filters.get(layer)
    if cached is None or cached[0] != current:
        filters = _pack_filters(layer.weight.to(dtype), geometry, x.shape)
        cached = _filters[layer] = (current, filters)
    bias = None if layer.bias is None else layer.bias.to(dtype)
    x = x.to(dtype, memory_format=torch.channels_last)
    return _convolve(x, cached[1], bias, geometry)


def _pack_filters(weight: Tensor, geometry: tuple[Any, ...], shape: torch.Size) -> Tensor:
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, shape)


def _convolve(x: Tensor, filters: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]) -> Tensor:
    return torch.ops.mkldnn._convolution_pointwise(x, filters, bias, *geometry, "none", [], "")


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b. For float32 torch calls MKL, which on AMD is far slower than oneDNN."""
    if not _suits_product(a, b):
        return a @ b
    return torch.ops.mkldnn._linear_pointwise(a, b.T.contiguous(), None, "none", [], "")


def growing_product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b, where rows and columns are images or classes, whose numbers keep changing.

    oneDNN keeps half a megabyte for each of the last thousand shapes, scattered over the heap.
    """
    if not _suits_product(a, b) or a.ndim != 2 or max(a.numel(), b.numel()) > MOST_PADDED:
        return product(a, b)
    return product(_padded(a), _padded(b.T).T)[: len(a), : b.shape[1]]


def _padded(rows: Tensor) -> Tensor:
    """Pad with zeros to one of eight lengths between each two powers of two."""
    missing = -len(rows) % 2 ** max(0, len(rows).bit_length() - 4)
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows


def _suits_product(a: Tensor, b: Tensor) -> bool:
    needs_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if needs_gradient or torch.compiler.is_exporting() or not a.is_cpu or a.dtype != torch.float32:
        return False
    return a.numel() * b.shape[1] >= LEAST_PRODUCT and can_multiply(torch.float32)


@cache
def can_multiply(dtype: torch.dtype) -> bool:
    """Tell whether matrix products work on this CPU, with this torch, in this type."""
    return _passes(_try_products, dtype)


@cache
def can_convolve(dtype: torch.dtype) -> bool:
    """Return whether `convolution` works on this CPU, with this torch, in this type."""
    return _passes(_try_convolution, dtype)


def _passes(trial: Callable[[Tensor], list[tuple[Tensor, Tensor]]], dtype: torch.dtype) -> bool:
    """Run `trial` on small whole numbers. It pairs each operator's result with the right one."""
    if not has_onednn():
        return False
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        values = (torch.arange(64, device="cpu") % 5 - 2).to(dtype)
        try:
            return all(
                result.shape == right.shape and torch.allclose(result, right, atol=0.02, rtol=0.01)
                for result, right in trial(values)
            )
        except (AttributeError, RuntimeError, TypeError):  # missing, changed, or not for this type
            return False


def _try_products(values: Tensor) -> list[tuple[Tensor, Tensor]]:
    x, weight, bias = values[:8].view(2, 4), values[8:20].view(3, 4), values[20:23]
    right = (x[:, None] * weight).sum(2) + bias
    frozen = _Packed(weight, values.dtype)
    trained = _Packed(weight.clone().requires_grad_(), values.dtype)
    return [
        (frozen.forward(x, bias, gelu=True), F.gelu(right)),
        (trained.forward(x, None), right - bias),
    ]


def _try_convolution(values: Tensor) -> list[tuple[Tensor, Tensor]]:
    x, weight, bias = values[:50].view(1, 2, 5, 5), values[:54].view(3, 2, 3, 3), values[:3]
    geometry = ((1, 0), (2, 1), (1, 2), 1)  # all differ, so that a change in their order shows
    result = _convolve(x, _pack_filters(weight, geometry, x.shape), bias, geometry)
    return [(result, F.conv2d(x, weight, bias, stride=(2, 1), padding=(1, 0), dilation=(1, 2)))]


def tensor_version(tensor: Tensor) -> tuple[object, ...]:
    """Return a value that changes when the tensor does.

    Writes through `.data` show only if they reach one of a few sampled values.
    """
    filters = tensor.ndim == 4 and not tensor.is_contiguous()  # their channels lie last
    flat = (tensor.permute(0, 2, 3, 1) if filters else tensor).detach().reshape(-1)
    return tensor.data_ptr(), tensor._version, flat[:: len(flat) // 8 + 1].tolist()


class _Packed:
    """A weight as oneDNN reads it fastest. It is derived, so it is never saved or copied.

    One that is being trained is only converted: a blocked layout would not repay itself in a step.
    """

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.stamp = _packing_stamp(weight, dtype)
        self.source = weight.detach()
        self.dtype = dtype
        self._frozen = not weight.requires_grad
        self._weight = self._pack(self.source.to(dtype))
        self._transposed: Tensor | None = None

    def forward(self, x: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
        fused, algorithm = ("gelu", "none") if gelu else ("none", "")
        bias = None if bias is None else bias.to(self.dtype)
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, bias, fused, [], algorithm)

    def backward(self, gradient: Tensor) -> Tensor:
        if not self._frozen:
            return product(gradient, self._weight)
        if self._transposed is None:
            self._transposed = self._pack(self.source.to(self.dtype).T)
        return torch.ops.mkldnn._linear_pointwise(gradient, self._transposed, None, "none", [], "")

    def _pack(self, weight: Tensor) -> Tensor:
        if not self._frozen:
            return weight
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), PACKED_ROWS)


class _Linear(torch.autograd.Function):
    """A linear layer that is packed in both directions. A frozen one keeps no input."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, packed: _Packed
    ) -> Tensor:
        ctx.packed = packed
        ctx.save_for_backward(x if weight.requires_grad else None)
        return packed.forward(x, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            ctx.packed.backward(gradient) if for_x else None,
            product(rows.T, x.flatten(0, -2)) if for_weight else None,
            rows.sum(0) if for_bias else None,
            None,
        )


_filters = weakref.WeakKeyDictionary[nn.Conv2d, tuple[object, Tensor]]()
_packs = weakref.WeakKeyDictionary[nn.Linear, _Packed]()


def _packing_stamp(weight: Tensor, dtype: torch.dtype) -> object:
    return tensor_version(weight), weight.requires_grad, dtype


def _packed(layer: nn.Linear, dtype: torch.dtype) -> _Packed:
    packed = _packs.get(layer)
    if packed is None or packed.stamp != _packing_stamp(layer.weight, dtype):
        packed = _packs[layer] = _Packed(layer.weight, dtype)
    return packed
