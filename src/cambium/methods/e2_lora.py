"""E²-LoRA: earlier stages keep their strongest output directions, and a new stage gets the rest.

Li, Qi, Tian and Geng, "Energy-Structured Low-Rank Adaptation for Continual Learning", arXiv
2605.27482. The updates are folded into the weights, and their gradients follow by the chain rule.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.loss_output import Loss
from cambium.engine.state import VariableState
from cambium.engine.trainer import Trainer
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.registry import register
from cambium.methods.slca import SLCA
from cambium.nets.insertions import Site
from cambium.nets.net import Net
from cambium.nets.onednn import product
from cambium.nets.vit import NO_INSERTIONS
from cambium.parts.adapters import projections
from cambium.parts.lora import token_moments
from cambium.parts.snapshots import frozen_copy

SHARE_STEP = 1e-5  # of the share of its energy that each stage keeps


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

    needs = AlignedMethod.needs | {"vit"}
    settings: Settings
    net: Net

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        tuned = ("qkv.weight", "fc1.weight")
        self.net = engine.backbone.trainable_copy(only=lambda name: name.endswith(tuned))
        shapes = [weight.shape for weight in self._weights(self.net)]
        self.components: Any = nn.ModuleList(EnergyComponents(*shape) for shape in shapes)

    def learn(self, stage: Stage) -> None:
        before = self.features_before_tuning(stage)
        with self.training_present_rows(stage):
            bases, updates = self._make_room(stage)
            self._train(stage, bases, updates)
            self._add_components(stage, updates)
        self.update_gaussians(stage, before)
        self.align_head(stage)

    def _make_room(self, stage: Stage) -> tuple[list[Tensor], nn.ModuleList]:
        """Cut the old components. Return the weights that remain, and new updates for the rest."""
        bases = []
        updates = nn.ModuleList()
        pretrained = self._weights(self.engine.backbone.net)
        for weight, old in zip(pretrained, self.components, strict=True):
            outputs, inputs = weight.shape
            old.cut(stage.index * outputs // (stage.index + 1))
            bases.append(weight + old.update.to(self.engine.device))
            if stage.index:
                updates.append(ComplementUpdate(old.tensors["directions"], inputs))
            else:
                updates.append(FullRankUpdate(outputs, inputs))
        return bases, updates.to(self.engine.device)

    def _train(self, stage: Stage, bases: list[Tensor], updates: Any) -> None:
        """Train the updates, which are folded into the net's weights after every step."""
        settings = self.settings.at(stage.index)
        weights = list(self._weights(self.net))

        @torch.no_grad()
        def fold() -> None:
            for weight, base, update in zip(weights, bases, updates, strict=True):
                torch.add(base, update(), out=weight)

        fold()
        loss = self._distilling_loss(stage)
        trained = nn.ModuleDict({"net": self.net, "updates": updates, "head": self.head})
        lr_scales = {"updates.": settings.net_lr_scale, "head.": settings.head_lr_scale}
        trainer = Trainer(self.engine, trained, settings, lr_scales=lr_scales)
        names = {id(weight): name for name, weight in trained.named_parameters()}
        for batch in trainer.batches(stage.images.augmented()):
            gradients = trainer.gradients(loss, batch)
            tensors = gradients.tensors
            for index, weight in enumerate(weights):
                with torch.no_grad():
                    chained = updates[index].gradients(tensors.pop(names[id(weight)]).float())
                tensors |= {f"updates.{index}.{name}": value for name, value in chained.items()}
            trainer.apply(gradients)
            fold()

    def _distilling_loss(self, stage: Stage) -> Loss:
        """Return the cross-entropy, with a divergence from the old logits of the net as it is."""
        present = stage.present
        temperature = self.settings.temperature
        old_net = frozen_copy(self.net) if stage.known else None
        old_head = frozen_copy(self.head)

        def loss(batch: Batch) -> dict[str, Tensor]:
            features = self.net(batch.pixels)
            terms = {"ce": self.cross_entropy(features, batch.labels, present)}
            if old_net:
                both = old_head(torch.stack([features, old_net(batch.pixels)]))[:, :, : stage.known]
                student, teacher = (both / temperature).log_softmax(2)
                divergence = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
                terms["kd"] = self.settings.distillation * temperature**2 * divergence
            return terms

        return loss

    @torch.no_grad()
    def _add_components(self, stage: Stage, updates: nn.ModuleList) -> None:
        """Keep the updates as components, in the order of their energy on one batch of images."""
        order = self.engine.rng("energies").permutation(len(stage.images))
        sample = stage.images.subset(order[: self.settings.batch_size])
        sites: list[Site] = ["norm1", "norm2"]
        moments = token_moments(self.engine, self.net, NO_INSERTIONS, sites, sample, "energies")
        for key, old, update in zip(sorted(moments), self.components, updates, strict=True):
            mean, second = moments[key]
            old.add(update().cpu(), (second - torch.outer(mean, mean)).cpu())

    def _weights(self, net: Net) -> Iterator[Tensor]:
        """Yield the weights that get updates, from the backbone's net or from the method's."""
        for site in ("qkv", "fc1"):
            yield from (layer.weight for layer in projections(self.engine.backbone, site, net))


class EnergyComponents(VariableState):
    """A layer's kept updates, whose sum is `directions` (k, outputs)ᵀ @ `inputs` (k, inputs).

    The directions are orthonormal. `shares` is, for each component, the share of its stage's
    energy that the stronger ones before it hold.
    """

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__(
            directions=torch.zeros(0, outputs),
            inputs=torch.zeros(0, inputs),
            shares=torch.zeros(0, dtype=torch.float64),
        )

    @property
    def update(self) -> Tensor:
        return self.tensors["directions"].T @ self.tensors["inputs"]

    def add(self, update: Tensor, covariance: Tensor) -> None:
        """Add the principal components of the update's outputs, for inputs of this covariance."""
        basis, square = torch.linalg.qr(update.double())
        energies, turn = torch.linalg.eigh(square @ covariance.double() @ square.T)
        energies = energies.flip(0).clamp(min=0)
        turn = turn.flip(1).T
        if not energies.any():
            return
        new = {
            "directions": (turn @ basis.T).float(),
            "inputs": (turn @ square).float(),
            "shares": (energies.cumsum(0) - energies) / energies.sum(),
        }
        self.tensors = {name: torch.cat([old, new[name]]) for name, old in self.tensors.items()}

    def cut(self, most: int) -> None:
        """Keep the same share of every stage's energy: the largest that fits in `most` rows."""
        shares = self.tensors["shares"]
        steps = 1
        if len(shares) > most:
            steps = math.floor((1 - float(shares.sort().values[most])) / SHARE_STEP) + 1
        kept = shares <= max(0, 1 - steps * SHARE_STEP)
        self.tensors = {name: tensor[kept] for name, tensor in self.tensors.items()}


class FullRankUpdate(nn.Module):
    """The first stage's B A, of the rank of the outputs.

    SGD never leaves the span of the first A's columns. So with A = Q R, training R and B Q gives
    the same product from a third of the parameters.
    """

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        start = torch.empty(outputs, inputs).uniform_(-(inputs**-0.5), inputs**-0.5)
        self.down = nn.Parameter(torch.linalg.cholesky(start.T @ start, upper=True).contiguous())
        self.up = nn.Parameter(torch.zeros(outputs, inputs))

    def forward(self) -> Tensor:
        return product(self.up, self.down)

    def gradients(self, of_weight: Tensor) -> dict[str, Tensor]:
        """Return the gradients of its parameters, from that of the weight which it updates."""
        down = product(self.up.T.contiguous(), of_weight)
        return {"up": product(of_weight, self.down.T), "down": down}


class ComplementUpdate(nn.Module):
    """A later stage's B A, for a fixed B that spans all directions but those `taken`.

    Under SGD, training A equals training B A itself on gradients without those directions.
    """

    taken: Tensor

    def __init__(self, taken: Tensor, inputs: int) -> None:
        super().__init__()
        self.register_buffer("taken", taken)
        self.update = nn.Parameter(torch.zeros(taken.shape[1], inputs))

    def forward(self) -> Tensor:
        return self.update

    def gradients(self, of_weight: Tensor) -> dict[str, Tensor]:
        """Return the gradients of its parameters, from that of the weight which it updates."""
        inside = product(self.taken.T.contiguous(), product(self.taken, of_weight))
        return {"update": of_weight - inside}
