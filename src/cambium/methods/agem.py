"""Averaged gradient episodic memory: never step against the gradient of the memory.

Chaudhry, Ranzato, Rohrbach and Elhoseiny, "Efficient Lifelong Learning with A-GEM",
arXiv 1812.00420.
"""

from dataclasses import replace

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.engine.loss_output import Named
from cambium.methods.base.finetune import NetMethod
from cambium.methods.base.registry import register
from cambium.parts.memory import ImageMemory


@register("agem")
class AGEM(NetMethod):
    """Takes out of each gradient whatever would raise the loss on stored images."""

    class Settings(NetMethod.Settings):
        epochs: NonNegativeInt = 1
        batch_size: PositiveInt = 32
        memory_per_stage: PositiveInt = 250
        """Random images that are kept at the end of each stage."""
        replay_size: PositiveInt = 128
        """Stored images behind each reference gradient."""

    needs = NetMethod.needs | {"stored-images"}
    offers = frozenset({"online-scoring"})
    forgets = True  # it keeps the old loss from rising at first order only
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.memory = ImageMemory()

    def learn(self, stage: Stage) -> None:
        rng = self.engine.rng("memory")
        trainer = self.trainer(stage)
        stored = self.memory.images(stage.images.view).augmented()
        load = self.engine.loader(stored)
        size = min(self.settings.replay_size, len(stored))
        for step, batch in enumerate(trainer.batches(stage.images.augmented())):
            gradients = trainer.gradients(self.plain_loss, batch)
            if size:
                (replayed,) = load([rng.choice(len(stored), size, replace=False)], "memory", step)
                reference = trainer.gradients(self.plain_loss, replayed).tensors
                gradients = replace(gradients, tensors=projected(gradients.tensors, reference))
            trainer.apply(gradients)
        kept = rng.permutation(len(stage.images))[: self.settings.memory_per_stage]
        self.memory.add(stage.images.subset(kept))


def projected(gradient: Named, reference: Named) -> Named:
    """Return g - min(0, g·r) / (r·r) r, with all parameters as one vector (equation 11)."""

    def dot(other: Named) -> Tensor:
        return torch.stack([(other[name] * r).sum() for name, r in reference.items()]).sum()

    share = dot(gradient).clamp(max=0) / dot(reference).clamp(min=1e-30)
    return {
        name: torch.addcmul(g, reference[name], share, value=-1) for name, g in gradient.items()
    }
