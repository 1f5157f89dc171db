"""The gradient of a batch, summed over pieces of it in a fixed order."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cambium.engine.core import Engine
from cambium.engine.encoding import evaluating
from cambium.engine.hardware import keep_freed_memory
from cambium.engine.loading import Batch
from cambium.engine.streams import even_slices, in_streams
from cambium.errors import CambiumError
from cambium.nets import kernels

Loss = Callable[[Batch], Mapping[str, Tensor]]
"""Named terms, which are summed. Each is a mean over the batch or does not depend on it.

A loss must be pure: on a CPU it is called for several pieces of a batch at once.
"""

CPU_PIECE_PIXELS = 8 * 224**2  # larger pieces are no faster on a CPU, and take more memory


@dataclass(frozen=True)
class Gradients:
    tensors: dict[str, Tensor]
    """By parameter name. Parameters that the loss does not reach are absent."""
    terms: dict[str, Tensor]
    images: int


class Accumulator:
    def __init__(self, engine: Engine, module: nn.Module) -> None:
        self.engine, self.module = engine, module
        self._piece = engine.micro_batch
        self._draws = False  # whether the loss has used torch's generator, as dropout does
        if engine.device.type == "cpu":
            keep_freed_memory()

    @property
    def trained(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.module.named_parameters() if p.requires_grad}

    def __call__(self, loss: Loss, batch: Batch, *seed: int | str) -> Gradients:
        norms = _trained_batch_norms(self.module)
        splits = self.engine.device.type == "cpu" and not norms
        while True:
            most = CPU_PIECE_PIXELS // batch.pixels.shape[2:].numel() if splits else len(batch)
            pieces = [batch[rows] for rows in even_slices(len(batch), self._piece or max(1, most))]
            largest, concurrent = max(map(len, pieces)), splits and not self._draws
            try:
                with _training(self.module), self.engine.seeded(*seed):
                    unused = torch.get_rng_state()
                    gradients = self._sum(loss, pieces, norms, concurrent)
                    drew = not torch.equal(unused, torch.get_rng_state())
            except torch.OutOfMemoryError:
                if largest == 1:
                    raise CambiumError("The device has too little memory for one image.") from None
                self._piece = math.ceil(largest / 2)
                continue
            if not (drew and concurrent and len(pieces) > 1):
                return gradients
            self._draws = True  # the streams raced for random numbers: again, one after another

    def _sum(
        self, loss: Loss, pieces: list[Batch], norms: list[nn.Module], concurrent: bool
    ) -> Gradients:
        trained, images = self.trained, sum(map(len, pieces))

        def of_piece(piece: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
            for norm in norms:  # one image may give BatchNorm a single value a channel
                norm.train(len(piece) > 1)
            with torch.enable_grad(), kernels.computing_in(self.engine.hardware.training_dtype):
                terms = {name: len(piece) / images * t for name, t in loss(piece).items()}
                total = torch.stack(list(terms.values())).sum()
                found = torch.autograd.grad(total, list(trained.values()), allow_unused=True)
            reached = {name: g for name, g in zip(trained, found, strict=True) if g is not None}
            return reached, {name: term.detach() for name, term in terms.items()}

        tensors: dict[str, Tensor] = {}
        terms: dict[str, Tensor] = {}
        for found, values in (in_streams if concurrent else map)(of_piece, pieces):
            while found:  # each is freed as soon as it is added
                name, gradient = found.popitem()
                if name in tensors:
                    tensors[name] += gradient
                else:  # autograd may hand out views, or one tensor for two parameters
                    tensors[name] = torch.empty_like(trained[name]).copy_(gradient)
            terms |= {name: terms.get(name, 0) + value for name, value in values.items()}
        return Gradients({n: tensors[n] for n in trained if n in tensors}, terms, images)


def _trained_batch_norms(module: nn.Module) -> list[nn.Module]:
    """Splitting a batch would change their statistics."""
    kind = nn.modules.batchnorm._BatchNorm
    return [part for part in _unfrozen(module) if isinstance(part, kind)]


@contextmanager
def _training(module: nn.Module) -> Iterator[None]:
    """Frozen parts stay in evaluation mode, so that their statistics cannot drift."""
    with evaluating(module):
        for part in _unfrozen(module):
            part.training = True
        yield


def _unfrozen(module: nn.Module) -> Iterator[nn.Module]:
    has_parameters = next(module.parameters(), None) is not None
    if not has_parameters or any(p.requires_grad for p in module.parameters()):
        yield module
        for child in module.children():
            yield from _unfrozen(child)
