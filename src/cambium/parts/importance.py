"""How much each parameter matters, from the gradients of single examples.

The square of a batch's mean gradient is no stand-in: near an optimum it is about 1 / batch of the
mean of the squares.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Literal

import torch
from torch import Tensor, nn

from cambium.engine.accumulating import Named
from cambium.engine.encoding import evaluating
from cambium.engine.loading import Batch
from cambium.engine.modes import Parts
from cambium.parts.heads import LinearHead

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
    trained, count = Parts(module).trained, 0
    sums = {name: torch.zeros_like(parameter) for name, parameter in trained.items()}
    with evaluating(module), torch.enable_grad():
        for batch in batches:
            found = _through_layers(module, trained, objectives, batch, power)
            for name, value in found or _one_by_one(trained, objectives, batch, power):
                sums[name] += value
            count += len(batch)
    return {name: total.div_(count) for name, total in sums.items()}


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
                    yield name, _raised(gradient, power)


def _through_layers(
    module: nn.Module,
    trained: dict[str, nn.Parameter],
    objectives: Objectives,
    batch: Batch,
    power: int,
) -> list[tuple[str, Tensor]] | None:
    """One backward pass for the batch, if each parameter is a linear layer's, used once an example.

    An example's gradient is then δ aᵀ, so Σ |δ aᵀ|^p = (|δ|^p)ᵀ |a|^p.
    """
    owners = {name.rpartition(".")[0] for name in trained}
    layers = {module.get_submodule(owner): f"{owner}." if owner else "" for owner in sorted(owners)}
    if not all(type(layer) in (nn.Linear, LinearHead) for layer in layers):
        return None
    calls: list[tuple[nn.Module, Tensor, Tensor, int]] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_hook(lambda m, x, y: calls.append((m, x[0], y, y._version)))
            )
        values = list(objectives(batch))
    once = len({call[0] for call in calls}) == len(calls)
    if not once or any(y.shape[:-1] != (len(batch),) or y._version != v for *_, y, v in calls):
        return None
    outputs = [call[2] for call in calls]
    deltas = [torch.zeros_like(output) for output in outputs]
    for value in values:
        found = torch.autograd.grad(value.sum(), outputs, retain_graph=True, materialize_grads=True)
        deltas = [total + _raised(g, power) for total, g in zip(deltas, found, strict=True)]
    sums = {}
    for (layer, inputs, *_), delta in zip(calls, deltas, strict=True):
        sums[f"{layers[layer]}weight"] = delta.T @ _raised(inputs.detach(), power).to(delta.dtype)
        sums[f"{layers[layer]}bias"] = delta.sum(0, dtype=torch.float32)
    return [(name, value) for name, value in sums.items() if name in trained]


def _raised(values: Tensor, power: int) -> Tensor:
    return values.abs() if power == 1 else values.square()
