"""A quadratic penalty that holds named parameters near where they were."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from cambium.engine.loss_output import Named
from cambium.engine.state import NamedTensors
from cambium.engine.step import Gradients

Tensors = Mapping[str, Tensor]


class Anchor(nn.Module):
    """Σ_i Ω_i (θ_i - θ°_i)² + rest. Entries that a parameter has gained since have Ω = 0."""

    def __init__(self) -> None:
        super().__init__()
        self.weights, self.places = NamedTensors(), NamedTensors()
        self.rest: Tensor
        self.register_buffer("rest", torch.zeros(()))

    def move(self, parameters: Tensors, importance: Tensors, decay: float = 1.0) -> None:
        """One anchor, the latest: Ω ← decay Ω + importance, and θ° ← θ."""
        for name, parameter in parameters.items():
            self.weights.like(name, parameter).mul_(decay).add_(importance[name])
            self.places.like(name, parameter).copy_(parameter.detach())

    def add(self, parameters: Tensors, importance: Tensors, decay: float = 1.0) -> None:
        """A further anchor beside the earlier ones, which `decay` weakens, at no further cost.

        a (θ - x)² + b (θ - y)² = (a + b) (θ - m)² + a b (x - y)² / (a + b), with m their mean.
        """
        self.rest *= decay
        for name, parameter in parameters.items():
            weight, place = self.weights.like(name, parameter), self.places.like(name, parameter)
            weight *= decay
            share = (importance[name] / (weight + importance[name])).nan_to_num(nan=1.0)
            self.rest += (weight * share * (parameter.detach() - place).square()).sum()
            place.lerp_(parameter.detach(), share)
            weight += importance[name]

    @torch.no_grad()
    def penalised(self, gradients: Gradients, parameters: Tensors, strength: float) -> Gradients:
        """With `strength` times the penalty as a further term. Its gradient is 2 Ω (θ - θ°)."""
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
