"""The fastest way to run a linear layer and attention at the current precision.

Precision applies inside nets only: they return float32, so heads and losses are always float32.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.nets import onednn

VERSION = 1  # part of every cache key: raise it when features change by more than rounding
SAFE_SUM = 1e25  # of exponentials: values and gradients still fit beside it in the range of a float

_dtype: ContextVar[torch.dtype] = ContextVar("dtype", default=torch.float32)

REDUCED_PRECISIONS = ("tf32", "bf16")


@contextmanager
def computing_in(dtype: torch.dtype) -> Iterator[None]:
    """Set the precision of every net called in this block, on this thread."""
    token = _dtype.set(dtype)
    try:
        with full_float32 if dtype == torch.float32 else nullcontext():
            yield
    finally:
        _dtype.reset(token)


def autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return the context in which a net computes at the current precision."""
    if torch.compiler.is_exporting():
        return nullcontext()
    dtype = _dtype.get()
    kind = "cuda" if device.type == "cuda" else "cpu"
    return torch.autocast(kind, enabled=dtype != torch.float32, dtype=dtype, cache_enabled=False)


def linear(x: Tensor, layer: nn.Linear, gelu: bool = False) -> Tensor:
    """Return `layer(x)`, after the exact GELU if that is asked for."""
    if _suits_onednn(x):
        return onednn.packed_linear(x, layer, _dtype.get(), gelu)
    y = F.linear(x, layer.weight, layer.bias)
    return F.gelu(y) if gelu else y


class Convolution(nn.Conv2d):
    """A convolution that keeps its weights converted between calls without gradients."""

    def forward(self, x: Tensor) -> Tensor:
        is_usual = self.padding_mode == "zeros" and not isinstance(self.padding, str)
        if not is_usual or x.ndim != 4 or torch.is_grad_enabled():
            return super().forward(x)
        if _suits_onednn(x) and onednn.can_convolve(_dtype.get()):
            return onednn.convolution(x, self, _dtype.get())
        return super().forward(x)


class Linear(nn.Linear):
    """A linear layer that keeps its weights converted between calls without gradients."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if torch.is_grad_enabled() else linear(x, self)


def _suits_onednn(x: Tensor) -> bool:
    watched = torch.compiler.is_exporting() or torch.overrides.has_torch_function_unary(x)
    return not watched and x.is_cpu and onednn.can_multiply(_dtype.get())


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return softmax(q kᵀ / √d) v, for tensors of (batch, heads, tokens, d)."""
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
    """Compute attention with ordinary operators, which have second derivatives."""
    return attention_weights(q, k) @ v


def attention_weights(q: Tensor, k: Tensor) -> Tensor:
    """Return softmax(q kᵀ / √d)."""
    return _scores(q, k).softmax(-1)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    # Softmax ignores a shift of the keys, and centred keys give small scores that bf16 holds well.
    k = k.clone(memory_format=torch.contiguous_format)
    k = k.sub_(k.detach().mean(-2, keepdim=True)).mul_(q.shape[-1] ** -0.5)
    return q @ k.transpose(-1, -2)


class _FullFloat32:
    """A context in which float32 convolutions and matrix products keep all their bits.

    By default, torch rounds the inputs of a GPU's convolutions to TF32. Its switches are
    process-wide, so the first thread to enter sets them and the last to leave puts them back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._changed: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self._lock:
            backends: Any = torch.backends
            switches = [(backends.mkldnn.matmul, backends.mkldnn)]
            switches.append((backends.mkldnn.conv, backends.mkldnn))
            if torch.cuda.is_initialized():
                # This is the parent of all CUDA switches. A child that follows it stays unset.
                if backends.cudnn.fp32_precision != "ieee":
                    self._set(backends.cudnn, backends)
                switches.append((backends.cudnn.conv, backends.cudnn))
                switches.append((backends.cuda.matmul, backends.cudnn))
            for switch, parent in switches:
                if switch.fp32_precision in REDUCED_PRECISIONS:
                    self._set(switch, parent)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            while self._changed and not self._users:
                switch, value = self._changed.pop()
                switch.fp32_precision = value

    def _set(self, switch: Any, parent: Any) -> None:
        value = switch.fp32_precision  # a switch set to "none" reports its parent's value
        self._changed.append((switch, "none" if value == parent.fp32_precision else value))
        switch.fp32_precision = "ieee"


full_float32 = _FullFloat32()
