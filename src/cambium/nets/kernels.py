"""The fastest way to run a linear layer and attention at the current precision.

Precision applies inside nets only: they return float32, so heads and losses are always float32.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

VERSION = 1  # part of every cache key: raise it when features change by more than rounding
PACKED_ROWS = 1024  # the number of tokens that oneDNN lays the weights out for

_dtype: ContextVar[torch.dtype] = ContextVar("dtype", default=torch.float32)


@contextmanager
def computing_in(dtype: torch.dtype) -> Iterator[None]:
    """Sets the precision of every net called in this block, on this thread."""
    token = _dtype.set(dtype)
    try:
        yield
    finally:
        _dtype.reset(token)


def autocast(device: torch.device) -> torch.autocast:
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
    trains = torch.is_grad_enabled() and any(p.requires_grad for p in layer.parameters())
    if trains or not _can_pack(x.device.type, dtype):
        y = layer(x)
    elif torch.is_grad_enabled() and x.requires_grad:
        y = _ThroughFrozen.apply(x.to(dtype), _packed(layer, dtype))
    else:
        return _packed(layer, dtype).forward(x.to(dtype), gelu)
    return F.gelu(y) if gelu else y


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q kᵀ / √d) v over (batch, heads, tokens, d)."""
    # In bf16 on a CPU, two oneDNN products take a third of the fused kernel's time.
    if q.dtype == torch.bfloat16 and q.device.type == "cpu":
        return plain_attention(q, k, v)
    return F.scaled_dot_product_attention(q, k, v)


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # Softmax ignores a shift of the keys, and centred keys give small scores that bf16 holds well.
    k = k.contiguous()
    weights = (q * q.shape[-1] ** -0.5) @ (k - k.mean(-2, keepdim=True)).transpose(-1, -2)
    return weights.softmax(-1) @ v


@cache
def _can_pack(device_type: str, dtype: torch.dtype) -> bool:
    if device_type != "cpu" or not has_onednn():
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class _Packed:
    """A layer's weights in oneDNN's blocked layout. Derived, so never saved or copied."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        self.stamp, self.dtype = _stamp(layer, dtype), dtype
        self.source = layer.weight.detach()
        self.weight = self._pack(self.source)
        self.bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    @cached_property
    def transposed(self) -> Tensor:
        return self._pack(self.source.T)

    def forward(self, x: Tensor, gelu: bool = False) -> Tensor:
        fused, algorithm = ("gelu", "none") if gelu else ("none", "")
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, fused, [], algorithm)

    def backward(self, gradient: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(gradient, self.transposed, None, "none", [], "")

    def _pack(self, weight: Tensor) -> Tensor:
        dense = weight.to(self.dtype).contiguous()
        return torch.ops.mkldnn._reorder_linear_weight(dense, PACKED_ROWS)


class _ThroughFrozen(torch.autograd.Function):
    """A frozen layer between trained ones: it needs neither its input nor a weight gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: _Packed) -> Tensor:
        ctx.packed = packed
        return packed.forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.packed.backward(gradient), None


_packs: weakref.WeakKeyDictionary[nn.Linear, _Packed] = weakref.WeakKeyDictionary()


def _packed(layer: nn.Linear, dtype: torch.dtype) -> _Packed:
    packed = _packs.get(layer)
    if packed is None or packed.stamp != _stamp(layer, dtype):
        packed = _packs[layer] = _Packed(layer, dtype)
    return packed


def _stamp(layer: nn.Linear, dtype: torch.dtype) -> tuple[object, ...]:
    return dtype, *((p.data_ptr(), p._version) for p in (layer.weight, layer.bias) if p is not None)
