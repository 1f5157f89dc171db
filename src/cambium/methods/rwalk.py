"""Riemannian walk: a running Fisher information, and the path integral measured by it.

Chaudhry, Dokania, Ajanthan and Torr, "Riemannian Walk for Incremental Learning: Understanding
Forgetting and Intransigence", arXiv 1801.10112.
"""

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.engine.loss_output import Named
from cambium.engine.state import NamedTensors
from cambium.methods.base.registry import register
from cambium.methods.base.regularization import PenaltyMethod
from cambium.parts.exemplars import Budget, Exemplars
from cambium.parts.regularization import PathIntegral


@register("rwalk")
class RWalk(PenaltyMethod):
    """Holds the weights by their Fisher information and their part in lowering the loss."""

    class Settings(PenaltyMethod.Settings):
        strength: NonNegativeFloat = 0.1
        recency: float = Field(0.9, gt=0, le=1)
        """α, the newest batch's share in the running Fisher information."""
        interval: PositiveInt = 10
        """Δt, the steps over which the path is measured at a time."""
        damping: PositiveFloat = 1e-7
        """ε, beside the divergence that a piece of the path is divided by."""
        memory_per_class: NonNegativeInt = 0
        """Exemplars to train on as well. With any, choose the softmax `seen`."""

    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.fisher = NamedTensors()
        self.scores = NamedTensors()
        self.memory: Exemplars | None = None
        if settings.memory_per_class:
            self.memory = Exemplars(Budget(memory_per_class=settings.memory_per_class))
            self.needs |= {"stored-images"}

    def learn(self, stage: Stage) -> None:
        settings = self.settings
        weights = self.weights
        images = stage.images if self.memory is None else self.memory.with_stage(stage)
        fisher = {name: self.fisher.like(name, weight) for name, weight in weights.items()}
        path = PathIntegral(weights)
        gained = {name: torch.zeros_like(weight) for name, weight in weights.items()}

        def score_the_path() -> None:
            for name, gain, distance in path.finish():
                gained[name] += gain / (fisher[name] * distance.square() / 2 + settings.damping)

        for count, step in enumerate(self.penalised_steps(stage, images, settings.strength), 1):
            for name, newest in self.fisher_information([step.batch], "true").items():
                fisher[name].lerp_(newest, settings.recency)
            path.extend(step.gradients.tensors)
            if count % settings.interval == 0:
                score_the_path()
        score_the_path()
        scores = {
            name: self.scores.like(name, gain).add_(gain.clamp(min=0)).div_(2)
            for name, gain in gained.items()
        }
        fisher, scores = _up_to_one(fisher), _up_to_one(scores)
        self.anchor.move(weights, {name: fisher[name] + scores[name] for name in weights}, decay=0)
        if self.memory is not None:
            self.memory.update(stage, self.encode)


def _up_to_one(tensors: Named) -> Named:
    """Scale all tensors by one factor, so that their largest entry is 1."""
    largest = torch.stack([tensor.max() for tensor in tensors.values()]).max()
    return {name: tensor / largest.clamp(min=1e-30) for name, tensor in tensors.items()}
