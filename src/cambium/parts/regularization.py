"""Parts of regularization methods: how much each weight matters, and the penalty that holds it."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.hardware import is_out_of_memory
from cambium.engine.inference import evaluating
from cambium.engine.loss_output import Named
from cambium.engine.state import NamedTensors
from cambium.engine.step import Gradients, TrainableParts
from cambium.errors import CambiumError
from cambium.parts.per_sample_gradients import PerSampleGradients, raised

log = logging.getLogger(__name__)

CPU_INPUTS, GPU_INPUTS = 2**19, 2**22

Tensors = Mapping[str, Tensor]
Objectives = Callable[[Batch], Iterable[Tensor]]
"""One or more values (B,) for a batch, of which each depends on its own example alone."""
FisherLabel = Literal["sampled", "every", "predicted", "true", "true-weighted"]


def log_likelihoods(logits: Tensor, labels: Tensor, which: FisherLabel) -> Iterator[Tensor]:
    """Return objectives whose squared gradients sum to the Fisher information, or estimate it.

    Args:
        logits: (B, C).
        labels: (B,).
        which: The class whose likelihood is taken. `every` gives Σ_c p_c (∂ log p_c)², and
            `true-weighted` gives that sum's term for the true class.

    Returns:
        Tensors of shape (B,), for `importances`.

    Example:
        ```python
        objectives = log_likelihoods(logits, batch.labels, "sampled")
        ```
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
    """Measure how much each trained parameter matters, from the gradients of single examples.

    The square of a batch's mean gradient is no stand-in: near an optimum it is about 1 / batch of
    the mean of the squares. When memory runs out, fewer examples are taken at once, which does not
    change the result.

    Args:
        module: It is measured in evaluation mode. If it is a method, no more examples are taken
            at once than its engine trains on at once.
        objectives: From a batch to one or more tensors with a value for each example.
        batches: The examples.
        power: 2 for the Fisher information, or 1 for MAS.

    Returns:
        The mean over examples of Σ |∂ objective / ∂θ|^power, by parameter name.

    Example:
        ```python
        def objectives(batch):
            return log_likelihoods(self.logits(batch.pixels), batch.labels, "sampled")

        fisher = importances(self, objectives, [self.engine.batch(stage.images)])
        ```
    """
    engine: Engine | None = getattr(module, "engine", None)
    limits = [engine.micro_batch, engine.history.reduced_micro_batch] if engine else []
    trained = TrainableParts(module).trained
    sums = {name: torch.zeros_like(parameter) for name, parameter in trained.items()}
    count = 0
    together = True

    def measure(micro_batch: Batch) -> Named:
        """Sum apart from `sums`, so that running out of memory halfway counts nothing twice."""
        nonlocal together
        values = _together(trained, objectives, micro_batch, power) if together else None
        together = values is not None
        totals: Named = {}
        for name, value in values or _one_by_one(trained, objectives, micro_batch, power):
            totals[name] = totals[name].add_(value) if name in totals else value.float()
        return totals

    with evaluating(module), torch.enable_grad():
        for batch in batches:
            device = batch.pixels.device
            most = measured_at_once(batch.pixels[0].numel(), device)
            start = 0
            while start < len(batch):
                micro_batch = batch[start : start + min([most, *filter(None, limits)])]
                try:
                    totals = measure(micro_batch)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    limits.append(_halved(len(micro_batch), device, engine))
                    continue
                while totals:  # each is freed as soon as it is added
                    name, value = totals.popitem()
                    sums[name] += value.view_as(sums[name])
                start += len(micro_batch)
            count += len(batch)
    return {name: total.div_(count) for name, total in sums.items()}


def _halved(size: int, device: torch.device, engine: Engine | None) -> int:
    """Report that `size` examples ran out of memory, and return the number to try next."""
    if size == 1:
        raise CambiumError(f"{device} has too little free memory for one image.") from None
    half = math.ceil(size / 2)
    log.warning("%s ran out of memory: measuring importances %d images at a time.", device, half)
    if engine:
        engine.history.record_micro_batch(half)
    return half


def measured_at_once(values: int, device: torch.device) -> int:
    """Return how many examples of this size to take at once. All their activations are kept."""
    return max(1, (CPU_INPUTS if device.type == "cpu" else GPU_INPUTS) // values)


def _one_by_one(
    trained: dict[str, nn.Parameter], objectives: Objectives, batch: Batch, power: int
) -> Iterator[tuple[str, Tensor]]:
    """Take one backward pass for each example and objective, which works for any net."""
    for row in range(len(batch)):
        for value in objectives(batch[row : row + 1]):
            gradients = torch.autograd.grad(
                value.sum(), list(trained.values()), retain_graph=True, allow_unused=True
            )
            for name, gradient in zip(trained, gradients, strict=True):
                if gradient is not None:
                    yield name, raised(gradient, power)


def _together(
    trained: dict[str, nn.Parameter], objectives: Objectives, batch: Batch, power: int
) -> Iterator[tuple[str, Tensor]] | None:
    """Take one backward pass for each objective. Return None if a parameter's use is unknown."""
    with PerSampleGradients(trained, len(batch)) as recorder:
        values = list(objectives(batch))
    outputs = [use.output for use in recorder.uses]
    seen = {use.name for use in recorder.uses}
    if not (recorder.understood and outputs):
        return None
    # A use within a function of the user's own, or in a compiled module, shows only in the graph.
    if unseen := [parameter for name, parameter in trained.items() if name not in seen]:
        slopes = torch.autograd.grad(values[0].sum(), unseen, retain_graph=True, allow_unused=True)
        if any(slope is not None for slope in slopes):
            return None

    def totals() -> Iterator[tuple[str, Tensor]]:
        for value in values:
            deltas = torch.autograd.grad(value.sum(), outputs, retain_graph=True, allow_unused=True)
            for use, delta in zip(recorder.uses, deltas, strict=True):
                if delta is not None:
                    yield use.name, use.total(delta, power)

    return totals()


class PathIntegral:
    """Each weight's part ω in the fall of the loss along its path (Zenke et al., 2017).

    Args:
        weights: Detached parameters by name, which the optimiser changes in place.

    Example:
        ```python
        path = PathIntegral({name: p.detach() for name, p in self.named_parameters()})
        for step in trainer.steps(loss, images):
            path.extend(step.gradients.tensors)
        gains = {name: gain for name, gain, distance in path.finish()}
        ```
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._start = {name: weight.clone() for name, weight in weights.items()}
        self._last = {name: weight.clone() for name, weight in weights.items()}
        self._gains = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def extend(self, gradients: Mapping[str, Tensor]) -> None:
        """Add -g Δθ to ω, for the step that was really taken: under momentum it is not -lr g."""
        for name, weight in self._weights.items():
            if name in gradients:
                self._gains[name].addcmul_(gradients[name], self._last[name].sub_(weight))
            self._last[name].copy_(weight)

    def finish(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield each name with its ω and its displacement. The path then starts anew."""
        for name, weight in self._weights.items():
            gain = self._gains[name]
            distance = weight - self._start[name]
            self._gains[name] = torch.zeros_like(gain)
            self._start[name].copy_(weight)
            yield name, gain, distance


class QuadraticPenalty(nn.Module):
    """The penalty Σ_i Ω_i (θ_i - θ°_i)² + rest, which holds parameters near an anchor θ°.

    It is saved with the method. Entries that a parameter has gained since have Ω = 0.

    Example:
        ```python
        for batch in trainer.batches(images):
            gradients = trainer.gradients(loss, batch)
            trainer.apply(self.penalty.penalised(gradients, parameters, strength=100.0))
        self.penalty.move(parameters, fisher)
        ```
    """

    def __init__(self) -> None:
        super().__init__()
        self.weights = NamedTensors()  # Ω
        self.places = NamedTensors()  # θ°
        self.rest: Tensor
        self.register_buffer("rest", torch.zeros(()))

    def move(self, parameters: Tensors, importance: Tensors, decay: float = 1.0) -> None:
        """Move the one anchor to the parameters: Ω ← decay Ω + importance, and θ° ← θ."""
        for name, parameter in parameters.items():
            self.weights.like(name, parameter).mul_(decay).add_(importance[name])
            self.places.like(name, parameter).copy_(parameter.detach())

    def add(self, parameters: Tensors, importance: Tensors, decay: float = 1.0) -> None:
        """Add an anchor beside the earlier ones, which `decay` weakens. The cost does not grow.

        a (θ - x)² + b (θ - y)² = (a + b) (θ - m)² + a b (x - y)² / (a + b), with m their mean.
        """
        self.rest *= decay
        for name, parameter in parameters.items():
            weight = self.weights.like(name, parameter)
            place = self.places.like(name, parameter)
            weight *= decay
            share = (importance[name] / (weight + importance[name])).nan_to_num(nan=1.0)
            self.rest += (weight * share * (parameter.detach() - place).square()).sum()
            place.lerp_(parameter.detach(), share)
            weight += importance[name]

    @torch.no_grad()
    def penalised(self, gradients: Gradients, parameters: Tensors, strength: float) -> Gradients:
        """Return the gradients with `strength` times the penalty, whose slope is 2 Ω (θ - θ°)."""
        if not self.weights.tensors or not strength:
            return gradients
        tensors: Named = {}
        total = self.rest.clone()
        for name, parameter in parameters.items():
            away = parameter - self.places.like(name, parameter)
            pull = away * self.weights.like(name, parameter)
            total += away.mul_(pull).sum()
            tensors[name] = pull.mul_(2 * strength).add_(gradients.tensors.get(name, 0))
        terms = gradients.terms | {"penalty": strength * total}
        return replace(gradients, tensors=tensors, terms=terms)
