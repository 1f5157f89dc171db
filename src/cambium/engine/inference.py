"""Running a function over images without gradients, as fast as the device allows."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TypeVar

import torch
from torch import Tensor

from cambium.data.images import ImageSet
from cambium.data.view import View
from cambium.engine import distributed
from cambium.engine.hardware import Hardware
from cambium.engine.loading import ahead, decode_for, to_batch
from cambium.engine.streams import even_slices, in_streams
from cambium.errors import CambiumError
from cambium.nets import kernels

Result = TypeVar("Result")

# Pixels in a batch. On a CPU the activations of four 224-pixel images stay in the cache.
CPU_PIXELS = 4 * 224**2
GPU_PIXELS = 128 * 224**2
EXCHANGED_BATCHES = 8  # of each process at a time


def batch_size(view: View, hardware: Hardware) -> int:
    values = 3 * (CPU_PIXELS if hardware.device.type == "cpu" else GPU_PIXELS) // view.channels
    return max(1, min(1024, values // view.size**2))


def over_batches(
    function: Callable[[Tensor, slice], Result], images: ImageSet, hardware: Hardware, workers: int
) -> Iterator[tuple[slice, Result]]:
    """Calls `function(pixels, rows)` on consecutive batches, and yields the results in order.

    They must be on the CPU, since several processes exchange them.
    """
    batches, group = even_slices(len(images), batch_size(images.view, hardware)), distributed.group
    batches = distributed.gathered(batches)[0]  # they depend on each machine's threads

    def decode(rows: slice) -> tuple[slice, Tensor]:
        return rows, decode_for(hardware.device, images.subset(rows))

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

    own = batches[group.rank :: group.size]
    if hardware.device.type == "cpu":  # each stream decodes for itself, so none waits for a decoder
        results = in_streams(lambda rows: compute(*decode(rows)), own)
    else:  # on a thread, so that the GPU does not stand still while the results are stored
        results = ahead(lambda decoded: compute(*decoded), ahead(decode, own, workers), 1)
    exchanged = 1 if group.size == 1 else EXCHANGED_BATCHES
    with contextlib.closing(results):  # type: ignore[type-var]
        for _ in range(0, len(batches), exchanged * group.size):
            done = distributed.gathered([*chain(*islice(results, exchanged))])
            yield from sorted(chain(*done), key=lambda result: result[0].start)
