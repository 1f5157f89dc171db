"""Several processes that run one program, and share out its batches.

Every process holds the whole model and takes the same steps. Outside `joined` there is one, and
all of this does nothing.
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
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def leads() -> bool:
    """Only the first process writes and prints."""
    return not group.rank


@contextmanager
def joined(address: str = "env://", rank: int = -1, size: int = -1) -> Iterator[None]:
    """By default, with the other processes that torchrun has started."""
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    own, quiet = not dist.is_initialized(), progress.console.quiet
    card = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if own:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if nccl else "gloo", address, PATIENCE, size, rank
        )
    if own and rank < 0:  # torchrun's group can be made only once, so it stays
        atexit.register(_leave)
    group.rank, group.size = dist.get_rank(), dist.get_world_size()
    group.local_rank = int(os.environ.get("LOCAL_RANK", 0)) if rank < 0 else rank
    progress.console.quiet = quiet or not leads()
    try:
        yield
    finally:
        vars(group).update(vars(_Group()))
        progress.console.quiet = quiet
        if own and rank >= 0:
            dist.destroy_process_group()
            if torch.cuda.is_initialized():
                torch.cuda.set_device(card)


def _leave() -> None:
    dist.destroy_process_group()
    # Gloo's threads need the interpreter to free their last tensors, and abort if it has ended.
    time.sleep(0.5)


def gathered(value: Result) -> list[Result]:
    """Every process's value, in order. Tensors in it must be on the CPU."""
    if group.size == 1:
        return [value]
    values: list[Any] = [None] * group.size
    with _talking():
        dist.all_gather_object(values, value)
    return values


def led(function: Callable[[], Result]) -> Result:
    """The first process calls it, and all get its result or its refusal."""
    if group.size == 1:
        return function()
    outcome: Any = None
    try:
        outcome = function() if leads() else None
    except (CambiumError, OSError) as error:
        outcome = error
    if isinstance(outcome := gathered(outcome)[0], Exception):
        raise outcome
    return outcome


def summed(values: Tensor) -> Tensor:
    """In place."""
    with _talking():
        dist.all_reduce(values)
    return values


def share_of(count: int) -> slice:
    """This process's part of so many items."""
    return slice(count * group.rank // group.size, count * (group.rank + 1) // group.size)


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CambiumError(f"Another process of this run has stopped: {error}") from error
