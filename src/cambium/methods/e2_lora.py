"""E²-LoRA: earlier stages keep their strongest output directions, and a new stage gets the rest.

Li, Qi, Tian and Geng, "Energy-Structured Low-Rank Adaptation for Continual Learning", arXiv
2605.27482. The updates are folded into the weights, and their gradients follow by the chain rule.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.trainer import Trainer
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.registry import register
from cambium.methods.slca import SLCA
from cambium.nets.vit import NO_INSERTIONS
from cambium.parts.adaptations import projections
from cambium.parts.energies import Complement, EnergyComponents, FullRank
from cambium.parts.moments import token_moments
from cambium.parts.snapshots import frozen_copy


@register("e2-lora")
class E2LoRA(AlignedMethod):
    """Gives each stage the output directions that hold least of the earlier stages' energy."""

    class Settings(SLCA.Settings):
        epochs: NonNegativeInt = 5
        optimizer: Literal["sgd"] = "sgd"
        milestones: tuple[NonNegativeInt, ...] = (4,)
        net_lr_scale: NonNegativeFloat = 0.05
        keep_aligned: bool = True
        logit_norm: PositiveFloat | None = None
        jitter: NonNegativeFloat = 2e-4
        distillation: NonNegativeFloat = 0.25
        """The weight of the divergence of the old logits from those without the new update."""
        temperature: PositiveFloat = 2.0
        """Softens both sides of it."""

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        tuned = ("qkv.weight", "fc1.weight")
        self.net = engine.backbone.trainable_copy(only=lambda name: name.endswith(tuned))
        self.components: Any = nn.ModuleList(EnergyComponents(*w.shape) for w in self._weights())

    def _weights(self, own: bool = True) -> Iterator[Tensor]:
        for site in ("qkv", "fc1"):
            layers = projections(self.engine.backbone, site, self.net if own else None)
            yield from (layer.weight for layer in layers)

    def tune(self, stage: Stage) -> None:
        engine, weights, updates = self.engine, list(self._weights()), nn.ModuleList()
        bases = []
        for pretrained, old in zip(self._weights(own=False), self.components, strict=True):
            outputs, inputs = pretrained.shape
            old.cut(stage.index * outputs // (stage.index + 1))
            bases.append(pretrained + old.update.to(engine.device))
            taken = old.tensors["directions"]
            updates.append(Complement(taken, inputs) if stage.index else FullRank(outputs, inputs))
        updates.to(engine.device)

        @torch.no_grad()
        def fold() -> None:
            for weight, base, update in zip(weights, bases, updates, strict=True):
                torch.add(base, update(), out=weight)

        fold()
        self._train(stage, updates, fold)
        order = engine.rng("energies").permutation(len(stage.images))
        some = stage.images.subset(order[: self.settings.batch_size])
        found = token_moments(engine, self.net, NO_INSERTIONS, ["norm1", "norm2"], some, "energies")
        with torch.no_grad():
            for key, old, update in zip(sorted(found), self.components, updates, strict=True):
                mean, second = found[key]
                old.add(update().cpu(), (second - torch.outer(mean, mean)).cpu())

    def _train(self, stage: Stage, updates: Any, fold: Callable[[], None]) -> None:
        s, present, known = self.settings.at(stage.index), stage.present, stage.known
        teacher, old_head = frozen_copy(self.net) if known else None, frozen_copy(self.head)

        def loss(batch: Batch) -> dict[str, Tensor]:
            features = self.net(batch.pixels)
            terms = {"ce": self.cross_entropy(features, batch.labels, present)}
            if teacher:
                both = old_head(torch.stack([features, teacher(batch.pixels)]))[:, :, :known]
                student, taught = (both / s.temperature).log_softmax(2)
                divergence = F.kl_div(student, taught, reduction="batchmean", log_target=True)
                terms["kd"] = s.distillation * s.temperature**2 * divergence
            return terms

        trained = nn.ModuleDict({"net": self.net, "updates": updates, "head": self.head})
        scales = {"updates.": s.net_lr_scale, "head.": s.head_lr_scale}
        trainer = Trainer(self.engine, trained, s, lr_scales=scales)
        names = {id(weight): name for name, weight in trained.named_parameters()}
        for batch in trainer.batches(stage.images.augmented()):
            gradients = trainer.gradients(loss, batch)
            tensors = gradients.tensors
            for index, weight in enumerate(self._weights()):
                with torch.no_grad():
                    found = updates[index].gradients(tensors.pop(names[id(weight)]).float())
                tensors |= {f"updates.{index}.{name}": value for name, value in found.items()}
            trainer.apply(gradients)
            fold()
