"""How much each parameter matters, from the gradients of single examples.

The square of a batch's mean gradient is no stand-in: near an optimum it is about 1 / batch of the
mean of the squares.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor, nn

from cambium.engine.accumulating import Named
from cambium.engine.encoding import evaluating
from cambium.engine.loading import Batch
from cambium.engine.modes import Parts
from cambium.parts.uses import Uses, raised

CPU_INPUTS, GPU_INPUTS = 2**19, 2**22

Objectives = Callable[[Batch], Iterable[Tensor]]
"""One or more values (B,) for a batch, of which each depends on its own example alone."""
FisherLabel = Literal["sampled", "every", "predicted", "true", "true-weighted"]


def log_likelihoods(logits: Tensor, labels: Tensor, which: FisherLabel) -> Iterator[Tensor]:
    """Objectives whose squared gradients add up to the Fisher information, or an estimate of it.

    `every` is Σ_c p_c (∂ log p_c)², and `true-weighted` that sum's term for the true class.
    """
    logs = logits.log_softmax(1)
    shares = logs.detach().exp()
    if which == "every":
        chosen = shares.argsort(1, descending=True)[:, : int((shares > 0).sum(1).max())]
    elif which == "sampled":
        chosen = torch.multinomial(shares, 1)
    else:
        chosen = (shares.argmax(1) if which == "predicted" else labels)[:, None]
    values = logs.gather(1, chosen).nan_to_num(neginf=0)  # of classes outside the softmax
    if which in ("every", "true-weighted"):
        values = values * shares.gather(1, chosen).sqrt()
    return iter(values.unbind(1))


def importances(
    module: nn.Module, objectives: Objectives, batches: Iterable[Batch], power: Literal[1, 2] = 2
) -> Named:
    """The mean over examples of Σ |∂ objective / ∂θ|^power, in evaluation mode."""
    trained, count, together = Parts(module).trained, 0, True
    sums = {name: torch.zeros_like(parameter) for name, parameter in trained.items()}
    with evaluating(module), torch.enable_grad():
        for batch in batches:
            size = measured_at_once(batch.pixels[0].numel(), batch.pixels.device)
            for piece in (batch[start : start + size] for start in range(0, len(batch), size)):
                found = _together(trained, objectives, piece, power) if together else None
                together = found is not None
                for name, value in found or _one_by_one(trained, objectives, piece, power):
                    sums[name] += value.view_as(sums[name])
            count += len(batch)
    return {name: total.div_(count) for name, total in sums.items()}


def measured_at_once(values: int, device: torch.device) -> int:
    """The number of examples, of so many values each. All their activations are kept."""
    return max(1, (CPU_INPUTS if device.type == "cpu" else GPU_INPUTS) // values)


def _one_by_one(
    trained: dict[str, nn.Parameter], objectives: Objectives, batch: Batch, power: int
) -> Iterator[tuple[str, Tensor]]:
    for row in range(len(batch)):
        for value in objectives(batch[row : row + 1]):
            found = torch.autograd.grad(
                value.sum(), list(trained.values()), retain_graph=True, allow_unused=True
            )
            for name, gradient in zip(trained, found, strict=True):
                if gradient is not None:
                    yield name, raised(gradient, power)


def _together(
    trained: dict[str, nn.Parameter], objectives: Objectives, batch: Batch, power: int
) -> Iterator[tuple[str, Tensor]] | None:
    """One backward pass for each objective, unless a parameter is used in an unknown way."""
    with Uses(trained, len(batch)) as uses:
        values = list(objectives(batch))
    outputs, seen = [use.output for use in uses.found], {use.name for use in uses.found}
    if not (uses.understood and outputs):
        return None
    # A use within a function of the user's own, or in a compiled module, shows only in the graph.
    if unseen := [parameter for name, parameter in trained.items() if name not in seen]:
        found = torch.autograd.grad(values[0].sum(), unseen, retain_graph=True, allow_unused=True)
        if any(gradient is not None for gradient in found):
            return None

    def totals() -> Iterator[tuple[str, Tensor]]:
        for value in values:
            found = torch.autograd.grad(value.sum(), outputs, retain_graph=True, allow_unused=True)
            for use, delta in zip(uses.found, found, strict=True):
                if delta is not None:
                    yield use.name, use.total(delta, power)

    return totals()
