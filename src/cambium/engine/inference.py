"""Running a function over images without gradients, as fast as the device allows."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from itertools import chain, islice
from typing import TypeVar

import torch
from torch import Tensor, nn

from cambium.data.images import ImageSet
from cambium.data.view import View
from cambium.engine import distributed
from cambium.engine.batches import decode_for, to_batch
from cambium.engine.hardware import Hardware, is_out_of_memory
from cambium.engine.threads import even_slices, parallel_map, parallel_workers, prefetch_map
from cambium.errors import CambiumError
from cambium.nets import kernels

Result = TypeVar("Result")

# Pixels in a batch. On a CPU the activations of four 224-pixel images stay in the cache.
CPU_PIXELS = 4 * 224**2
GPU_PIXELS = 128 * 224**2
EXCHANGED_BATCHES = 8  # of each process at a time


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode for the block. Afterwards each submodule is as it was."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode


def batch_size(view: View, hardware: Hardware) -> int:
    """Return the number of images in the batches that are fastest on this device."""
    values = 3 * (CPU_PIXELS if hardware.device.type == "cpu" else GPU_PIXELS) // view.channels
    return max(1, min(1024, values // view.size**2))


def batch_slices(count: int, view: View, hardware: Hardware) -> list[slice]:
    """Cut `count` images into the batches that are fastest on this device."""
    workers = parallel_workers() if hardware.device.type == "cpu" else 1
    return even_slices(count, batch_size(view, hardware), workers)


def compute_in_halves(
    function: Callable[[slice], Result], rows: slice, hardware: Hardware
) -> list[Result]:
    """Call `function(rows)` without gradients, halving the rows while memory runs out."""
    try:
        with torch.no_grad(), kernels.computing_in(hardware.dtype):
            return [function(rows)]
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    # The retry comes after the handler, because the error's traceback holds the activations.
    middle = (rows.start + rows.stop) // 2
    if middle == rows.start:
        raise CambiumError(f"{hardware.device} has too little free memory for one image.")
    first = compute_in_halves(function, slice(rows.start, middle), hardware)
    return first + compute_in_halves(function, slice(middle, rows.stop), hardware)


def over_batches(
    function: Callable[[Tensor, slice], Result], images: ImageSet, hardware: Hardware, workers: int
) -> Generator[tuple[slice, Result], None, None]:
    """Call `function(pixels, rows)` on consecutive batches, and yield the results in order.

    They must be on the CPU, since several processes exchange them.
    """
    group = distributed.group
    batches = batch_slices(len(images), images.view, hardware)
    batches = distributed.all_gather(batches)[0]  # they depend on each machine's threads

    def decode(rows: slice) -> tuple[slice, Tensor]:
        return rows, decode_for(hardware.device, images.subset(rows))

    def compute(rows: slice, decoded: Tensor) -> list[tuple[slice, Result]]:
        def of_part(part: slice) -> tuple[slice, Result]:
            chosen = decoded[part.start - rows.start : part.stop - rows.start]
            batch = to_batch(images.subset(part), chosen, hardware.device)
            return part, function(batch.pixels, part)

        return compute_in_halves(of_part, rows, hardware)

    share = batches[group.rank :: group.size]
    if hardware.device.type == "cpu":  # each worker decodes for itself, so none waits for a decoder
        results = parallel_map(lambda rows: compute(*decode(rows)), share)
    else:  # on a thread, so that the GPU does not stand still while the results are stored
        results = prefetch_map(
            lambda decoded: compute(*decoded), prefetch_map(decode, share, workers), 1
        )
    exchanged = 1 if group.size == 1 else EXCHANGED_BATCHES
    with contextlib.closing(results):  # type: ignore[type-var]
        for _ in range(0, len(batches), exchanged * group.size):
            done = distributed.all_gather([*chain(*islice(results, exchanged))])
            yield from sorted(chain(*done), key=lambda result: result[0].start)
