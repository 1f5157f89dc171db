"""Sharing a CPU's cores among independent streams of work.

Threads within an operator wait for each other after every call; streams never do.
"""

import ctypes
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TypeVar

import torch

from cambium.engine.loading import ahead

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_STREAMS = 8  # more would queue for the interpreter lock


def stream_count() -> int:
    """Return how many streams the calling thread's share of the CPU is divided into."""
    return min(torch.get_num_threads(), MAX_STREAMS) if _thread_limiters() else 1


def even_slices(count: int, most: int, streams: int = 1) -> list[slice]:
    """Cut `count` rows into slices of at most `most`. Several are shared equally by `streams`."""
    slices = math.ceil(count / most)
    if slices > 1:
        slices = min(count, slices + -slices % streams)
    return [slice(count * i // slices, count * (i + 1) // slices) for i in range(slices)]


def in_streams(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map`, in order. Gradient mode and precision are per thread, so `function` must set them.

    The calling thread's operators use one core until the iterator ends or is closed.
    """
    threads = torch.get_num_threads()
    streams = min(stream_count(), len(items))
    if streams <= 1:
        yield from map(function, items)
        return

    def in_stream(item: Item) -> Result:
        _limit_this_thread(threads // streams)
        return function(item)

    consumer = threading.get_ident()
    _limit_this_thread(1)  # idle helpers of the consumer would spin on the streams' cores
    try:
        yield from ahead(in_stream, items, streams)
    finally:
        if threading.get_ident() == consumer:  # the garbage collector may close it from another
            _limit_this_thread(threads)


def _limit_this_thread(count: int) -> None:
    """Set the number of threads for the calling thread's operators, and for no others.

    `torch.set_num_threads` also sets the number that every thread started later begins with.
    """
    if torch.get_num_threads() != count:  # a new thread takes torch's number at this first call
        for limit in _thread_limiters():
            limit(count)


@cache
def _thread_limiters() -> list[Callable[[int], object]]:
    """Return the per-thread setters of the OpenMP and MKL that torch is linked with, if any."""
    library = ctypes.CDLL(torch._C.__file__)
    if not (torch.backends.openmp.is_available() and hasattr(library, "omp_set_num_threads")):
        return []
    names = ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
    return [getattr(library, name) for name in names if hasattr(library, name)]
