"""Ordered maps on threads: to work ahead of a consumer, and to share out a CPU's cores.

Threads within one operator wait for each other after every call. Independent workers never do.
"""

import ctypes
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS = 8  # more would queue for the interpreter lock


def prefetch_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Map on threads, in order, at most two items a worker ahead of the consumer.

    Pillow and torch release the interpreter lock, so threads overlap without copying or start-up.
    """
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def parallel_workers() -> int:
    """Return how many workers the calling thread's share of the CPU is divided into."""
    return min(torch.get_num_threads(), MAX_WORKERS) if _thread_limiters() else 1


def even_slices(count: int, most: int, workers: int = 1) -> list[slice]:
    """Cut `count` rows into slices of at most `most`. Several are shared equally by `workers`."""
    slices = math.ceil(count / most)
    if slices > 1:
        slices = min(count, slices + -slices % workers)
    return [slice(count * i // slices, count * (i + 1) // slices) for i in range(slices)]


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Map in order, on workers that share out the calling thread's cores.

    Gradient mode and precision are per thread, so `function` must set them.
    The calling thread's operators use one core until the iterator ends or is closed.
    """
    threads = torch.get_num_threads()
    workers = min(parallel_workers(), len(items))
    if workers <= 1:
        yield from map(function, items)
        return

    def in_worker(item: Item) -> Result:
        _limit_this_thread(threads // workers)
        return function(item)

    consumer = threading.get_ident()
    _limit_this_thread(1)  # idle helpers of the consumer would spin on the workers' cores
    try:
        yield from prefetch_map(in_worker, items, workers)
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
