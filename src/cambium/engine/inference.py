"""Running a function over images without gradients, as fast as the device allows."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from cambium.data.images import ImageSet
from cambium.engine.hardware import Hardware
from cambium.engine.loading import ahead, decode_batch, to_batch
from cambium.errors import CambiumError
from cambium.nets import kernels

Result = TypeVar("Result")

# Pixels in a batch. On a CPU the activations of four 224-pixel images stay in the cache.
CPU_PIXELS = 4 * 224**2
GPU_PIXELS = 128 * 224**2
MAX_STREAMS = 8  # more would queue for the interpreter lock


def over_batches(
    function: Callable[[Tensor, slice], Result], images: ImageSet, hardware: Hardware, workers: int
) -> Iterator[tuple[slice, Result]]:
    """Calls `function(pixels, rows)` on consecutive batches, and yields the results in order."""
    on_cpu = hardware.device.type == "cpu"
    size = max(1, min(512, (CPU_PIXELS if on_cpu else GPU_PIXELS) // images.view.size**2))
    batches = [slice(start, start + size) for start in range(0, len(images), size)]

    def decode(rows: slice) -> tuple[slice, Tensor]:
        return rows, decode_batch(images.subset(rows))

    def compute(rows: slice, decoded: Tensor) -> tuple[slice, Result]:
        with torch.no_grad(), kernels.computing_in(hardware.dtype):
            pixels = to_batch(images.subset(rows), decoded, hardware.device).pixels
            try:
                return rows, function(pixels, rows)
            except torch.OutOfMemoryError:
                raise CambiumError(f"{hardware.device} has too little free memory.") from None

    if len(batches) == 1:
        yield compute(*decode(batches[0]))
    elif on_cpu:
        yield from _in_streams(lambda rows: compute(*decode(rows)), batches, workers)
    else:
        yield from (compute(*decoded) for decoded in ahead(decode, batches, workers))


def _in_streams(
    function: Callable[[slice], Result], batches: list[slice], workers: int
) -> Iterator[Result]:
    """Shares the cores among independent streams, each of which decodes and computes.

    Unlike threads within an operator, streams never wait for each other or for the decoder.
    """
    threads = torch.get_num_threads()
    streams = max(1, min(threads, workers, MAX_STREAMS, len(batches)))

    def in_stream(rows: slice) -> Result:
        if torch.get_num_threads() != threads // streams:
            torch.set_num_threads(threads // streams)
        return function(rows)

    try:
        yield from ahead(in_stream, batches, streams)
    finally:
        torch.set_num_threads(threads)  # the streams' setting is also the default of new threads
