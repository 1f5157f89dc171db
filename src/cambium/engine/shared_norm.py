"""BatchNorm over a batch whose images lie in several processes. torch's own needs GPUs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cambium.engine import distributed


class SharedBatchNorm(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        shared = func is F.batch_norm and kwargs["training"]
        return (_batch_norm if shared else func)(*args, **kwargs or {})


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return distributed.summed(values.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Summed.apply(gradient.contiguous())


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    y = x.float().movedim(1, -1)
    rows = y.flatten(0, -2)
    totals = _Summed.apply(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
    count = totals[-1].detach()
    mean = totals[:-1] / count
    variance = _Summed.apply((rows - mean).square().sum(0)) / count
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * count / (count - 1), momentum)
    y = (y - mean) * (variance + eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).movedim(-1, 1).to(x.dtype)
