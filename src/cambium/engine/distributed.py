"""Several processes that run one program, and share out its batches.

Every process holds the whole model and takes the same steps. Outside `process_group` there is one,
and all of this does nothing.
"""

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cambium import progress
from cambium.errors import CambiumError

Result = TypeVar("Result")

PATIENCE = timedelta(hours=2)  # the others wait while the first saves a model


@dataclass
class _Group:
    rank: int = 0
    size: int = 1
    local_rank: int = 0


group = _Group()


def under_torchrun() -> bool:
    """Return whether torchrun has started this process along with others."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_main_process() -> bool:
    """Return whether this is the first process, which alone writes and prints."""
    return not group.rank


@contextmanager
def process_group(address: str = "env://", rank: int = -1, size: int = -1) -> Iterator[None]:
    """Join the other processes for the block; by default those that torchrun has started."""
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    is_new = not dist.is_initialized()
    quiet = progress.console.quiet
    card = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if is_new:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if nccl else "gloo", address, PATIENCE, size, rank
        )
    if is_new and rank < 0:  # torchrun's group can be made only once, so it stays
        atexit.register(_leave)
    group.rank, group.size = dist.get_rank(), dist.get_world_size()
    group.local_rank = int(os.environ.get("LOCAL_RANK", 0)) if rank < 0 else rank
    progress.console.quiet = quiet or not is_main_process()
    try:
        yield
    finally:
        vars(group).update(vars(_Group()))
        progress.console.quiet = quiet
        if is_new and rank >= 0:
            dist.destroy_process_group()
            if torch.cuda.is_initialized():
                torch.cuda.set_device(card)


def _leave() -> None:
    dist.destroy_process_group()
    # Gloo's threads need the interpreter to free their last tensors, and abort if it has ended.
    time.sleep(0.5)


def all_gather(value: Result) -> list[Result]:
    """Return every process's value, in order. Tensors in it must be on the CPU."""
    if group.size == 1:
        return [value]
    values: list[Any] = [None] * group.size
    with _talking():
        dist.all_gather_object(values, value)
    return values


def on_main_process(function: Callable[[], Result]) -> Result:
    """Call a function in the main process only, and give all processes its result or refusal."""
    if group.size == 1:
        return function()
    outcome: Any = None
    try:
        outcome = function() if is_main_process() else None
    except (CambiumError, OSError) as error:
        outcome = error
    if isinstance(outcome := all_gather(outcome)[0], Exception):
        raise outcome
    return outcome


def all_reduce(values: Tensor) -> Tensor:
    """Sum a tensor over all processes, in place."""
    with _talking():
        dist.all_reduce(values)
    return values


def share_of(count: int) -> slice:
    """Return this process's part of so many items."""
    return slice(count * group.rank // group.size, count * (group.rank + 1) // group.size)


@contextmanager
def _talking() -> Iterator[None]:
    """Turn a failed exchange with the other processes into a clear error."""
    try:
        yield
    except RuntimeError as error:
        raise CambiumError(f"Another process of this run has stopped: {error}") from error


class SharedBatchNorm(TorchFunctionMode):
    """Computes BatchNorm over a batch that lies in several processes. torch's own needs GPUs."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        shared = func is F.batch_norm and kwargs["training"]
        return (_batch_norm if shared else func)(*args, **kwargs or {})


class _AllReduce(torch.autograd.Function):
    """The sum over all processes, with a gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return all_reduce(values.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.apply(gradient.contiguous())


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
    totals = _AllReduce.apply(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
    count = totals[-1].detach()
    mean = totals[:-1] / count
    variance = _AllReduce.apply((rows - mean).square().sum(0)) / count
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * count / (count - 1), momentum)
    y = (y - mean) * (variance + eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).movedim(-1, 1).to(x.dtype)
