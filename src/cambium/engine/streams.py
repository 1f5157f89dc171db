"""Sharing a CPU's cores among independent streams of work.

Threads within an operator wait for each other after every call; streams never do.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from cambium.engine.loading import ahead

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_STREAMS = 8  # more would queue for the interpreter lock


def stream_count() -> int:
    return min(torch.get_num_threads(), MAX_STREAMS)


def even_slices(count: int, most: int) -> list[slice]:
    """Slices of at most `most` rows. If there are several, every stream gets an equal share."""
    slices = math.ceil(count / most)
    if slices > 1:
        slices = min(count, slices + -slices % stream_count())
    return [slice(count * i // slices, count * (i + 1) // slices) for i in range(slices)]


def in_streams(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map`, in order. Gradient mode and precision are per thread, so `function` must set them."""
    threads, streams = torch.get_num_threads(), min(stream_count(), len(items))
    if streams <= 1:
        yield from map(function, items)
        return

    def in_stream(item: Item) -> Result:
        if torch.get_num_threads() != threads // streams:
            torch.set_num_threads(threads // streams)
        return function(item)

    torch.set_num_threads(1)  # idle helpers of the consumer would spin on the streams' cores
    try:
        yield from ahead(in_stream, items, streams)
    finally:
        torch.set_num_threads(threads)
