"""Running a function over images without gradients, as fast as the device allows."""

import contextlib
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
    batches = [slice(at, min(at + size, len(images))) for at in range(0, len(images), size)]

    def decode(rows: slice) -> tuple[slice, Tensor]:
        return rows, decode_batch(images.subset(rows))

    def compute(rows: slice, decoded: Tensor) -> list[tuple[slice, Result]]:
        """In halves where the device has no room for the batch."""
        with (
            contextlib.suppress(torch.OutOfMemoryError),
            torch.no_grad(),
            kernels.computing_in(hardware.dtype),
        ):
            pixels = to_batch(images.subset(rows), decoded, hardware.device).pixels
            return [(rows, function(pixels, rows))]
        if len(decoded) == 1:
            raise CambiumError(f"{hardware.device} has too little free memory for one image.")
        half = len(decoded) // 2
        first, second = slice(rows.start, rows.start + half), slice(rows.start + half, rows.stop)
        return compute(first, decoded[:half]) + compute(second, decoded[half:])

    if len(batches) == 1:
        yield from compute(*decode(batches[0]))
    elif on_cpu:
        for results in _in_streams(lambda rows: compute(*decode(rows)), batches, workers):
            yield from results
    else:
        for decoded in ahead(decode, batches, workers):
            yield from compute(*decoded)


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
