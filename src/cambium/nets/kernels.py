"""The fastest way to run a linear layer and attention at the current precision.

Precision applies inside nets only: they return float32, so heads and losses are always float32.
"""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

VERSION = 1  # part of every cache key: raise it when features change by more than rounding
PACKED_ROWS = 1024  # the number of tokens that oneDNN lays the weights out for
SAFE_SUM = 1e25  # of exponentials: values and gradients still fit beside it in the range of a float

_dtype: ContextVar[torch.dtype] = ContextVar("dtype", default=torch.float32)


@contextmanager
def computing_in(dtype: torch.dtype) -> Iterator[None]:
    """Sets the precision of every net called in this block, on this thread."""
    token = _dtype.set(dtype)
    try:
        yield
    finally:
        _dtype.reset(token)


def autocast(device: torch.device) -> AbstractContextManager[object]:
    if torch.compiler.is_exporting():
        return nullcontext()
    dtype = _dtype.get()
    kind = "cuda" if device.type == "cuda" else "cpu"
    return torch.autocast(kind, enabled=dtype != torch.float32, dtype=dtype, cache_enabled=False)


@cache
def has_onednn() -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and bool(torch.backends.mkldnn.is_available())


def linear(x: Tensor, layer: nn.Linear, gelu: bool = False) -> Tensor:
    """`layer(x)`, then the exact GELU if asked for."""
    dtype = _dtype.get()
    watched = torch.compiler.is_exporting() or torch.overrides.has_torch_function_unary(x)
    if watched or not _can_pack(x.device.type, dtype):
        y = layer(x)
    elif torch.is_grad_enabled() and any(t.requires_grad for t in (x, *layer.parameters())):
        y = _Linear.apply(x.to(dtype), layer.weight, layer.bias, _packed(layer, dtype))
    else:
        return _packed(layer, dtype).forward(x.to(dtype), layer.bias, gelu)
    return F.gelu(y) if gelu else y


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b. For float32 torch calls MKL, which on AMD is far slower than oneDNN."""
    plain = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    plain = plain or torch.compiler.is_exporting() or not (a.is_cpu and has_onednn())
    if plain or a.dtype != torch.float32 or not (a.numel() and b.numel()):
        return a @ b
    return torch.ops.mkldnn._linear_pointwise(a, b.T.contiguous(), None, "none", [], "")


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q kᵀ / √d) v over (batch, heads, tokens, d)."""
    if q.dtype != torch.bfloat16 or not q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v)
    # Here two products take half of the fused kernel's time, and a bare exp a third of softmax's.
    # A row of scores has the mean 0, so it seldom needs its maximum taken off.
    weights = _scores(q, k).exp_()
    sums = weights.sum(-1, keepdim=True)
    if all(1 / SAFE_SUM < extreme < SAFE_SUM for extreme in sums.detach().aminmax()):
        return (weights @ v) / sums
    return plain_attention(q, k, v)


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention_weights(q, k) @ v


def attention_weights(q: Tensor, k: Tensor) -> Tensor:
    return _scores(q, k).softmax(-1)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    # Softmax ignores a shift of the keys, and centred keys give small scores that bf16 holds well.
    k = k.clone(memory_format=torch.contiguous_format)
    k = k.sub_(k.detach().mean(-2, keepdim=True)).mul_(q.shape[-1] ** -0.5)
    return q @ k.transpose(-1, -2)


@cache
def _can_pack(device_type: str, dtype: torch.dtype) -> bool:
    if device_type != "cpu" or not has_onednn():
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def stamp(tensor: Tensor) -> tuple[object, ...]:
    """Changes when the tensor does. Writes through `.data` show only in the sampled values."""
    flat = tensor.detach().reshape(-1)
    return tensor.data_ptr(), tensor._version, flat[:: len(flat) // 8 + 1].tolist()


class _Packed:
    """A weight as oneDNN reads it fastest. Derived, so never saved or copied.

    One that is being trained is only converted: a blocked layout would not repay itself in a step.
    """

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.stamp, self.source = _packing_stamp(weight, dtype), weight.detach()
        self.dtype, self._frozen = dtype, not weight.requires_grad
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
    """Packed in both directions. A frozen layer keeps no input and gets no gradient."""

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
        (x,), (for_x, for_weight, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            ctx.packed.backward(gradient) if for_x else None,
            product(rows.T, x.flatten(0, -2)) if for_weight else None,
            rows.sum(0) if for_bias else None,
            None,
        )


_packs: weakref.WeakKeyDictionary[nn.Linear, _Packed] = weakref.WeakKeyDictionary()


def _packing_stamp(weight: Tensor, dtype: torch.dtype) -> object:
    return stamp(weight), weight.requires_grad, dtype


def _packed(layer: nn.Linear, dtype: torch.dtype) -> _Packed:
    packed = _packs.get(layer)
    if packed is None or packed.stamp != _packing_stamp(layer.weight, dtype):
        packed = _packs[layer] = _Packed(layer.weight, dtype)
    return packed
