"""Optimiser settings, learning-rate schedules, and optimiser state that can be saved."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from cambium.engine.state import NamedTensors
from cambium.errors import CambiumError
from cambium.settings import Settings

Optimizer = Literal["sgd", "adam", "adamw", "adagrad"]
Schedule = Literal["constant", "step", "cosine", "restarts"]

FULL_STAGE = 5000  # the images in a stage of CIFAR-100, for which the papers chose their settings
LEAST_BATCH_SIZE = 16
LEAST_EPOCHS = 4


class Training(Settings):
    """The settings of a `Trainer`. A trained method's settings extend these.

    Example:
        ```python
        class Settings(cambium.Training, cambium.Method.Settings):
            epochs: int = 5  # another default
            temperature: float = 2.0
        ```
    """

    epochs: NonNegativeInt = 1
    """Passes over a stage's images."""
    batch_size: PositiveInt = 32
    """Images per optimiser step."""
    drop_last: bool = False
    """Leave out each epoch's last, smaller batch, unless it is the only one."""
    optimizer: Optimizer = "sgd"
    """The optimiser."""
    lr: PositiveFloat = 0.01
    """The learning rate at the first epoch."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """SGD's momentum."""
    weight_decay: NonNegativeFloat = 0.0
    """Applies to every trained tensor."""
    clip_norm: PositiveFloat | None = None
    """Scales a longer gradient down to this length."""
    schedule: Schedule = "constant"
    """How the learning rate changes by epoch. `restarts` is cosines of 1, 2, 4, ... epochs."""
    milestones: tuple[NonNegativeInt, ...] = ()
    """The epochs at which `step` multiplies the rate by `lr_decay`."""
    lr_decay: PositiveFloat = 0.1
    """See `milestones`."""
    min_lr: NonNegativeFloat = 0.0
    """Where a cosine ends."""
    scale_batch_size: bool = False
    """Below 5,000 images, shrink the batches in proportion, to about 16. Off if a size is given."""
    scale_epochs: bool = False
    """Below 5,000 images, cut the epochs in proportion, down to 4. Off if a number is given."""

    def batch_size_for(self, images: int) -> int:
        """Return the batch size for so many images. Smaller ones keep up the number of updates."""
        if not self.scale_batch_size or not 0 < images < FULL_STAGE:
            return self.batch_size
        batches = math.ceil(images / _in_proportion(self.batch_size, images, LEAST_BATCH_SIZE))
        # A last batch of very few images would take a full step on a noisy gradient.
        return math.ceil(images / batches)

    def epochs_for(self, images: int) -> int:
        """Return the number of epochs for so many images. The schedule is compressed to fit."""
        if not self.scale_epochs:
            return self.epochs
        return _in_proportion(self.epochs, images, LEAST_EPOCHS)

    def lr_at(self, epoch: int) -> float:
        """Return an epoch's learning rate. Override this for a schedule of your own."""
        if self.schedule == "step":
            return self.lr * self.lr_decay ** sum(epoch >= m for m in self.milestones)
        if self.schedule == "constant":
            return self.lr
        if self.schedule not in ("cosine", "restarts"):
            raise CambiumError(
                f"There is no schedule {self.schedule!r}. Choose one of "
                f"{', '.join(get_args(Schedule))}, or override `lr_at` in the method's Settings."
            )
        start = 0
        length = self.epochs
        if self.schedule == "restarts":
            # The last cosine takes the epochs that are left, so training never ends on a restart.
            last = max(1, (self.epochs + 1).bit_length() - 1) - 1
            period = min((epoch + 1).bit_length() - 1, last)
            start = 2**period - 1
            length = self.epochs - start if period == last else 2**period
        cosine = math.cos(math.pi * (epoch - start) / max(1, length))
        return self.min_lr + (self.lr - self.min_lr) * (1 + cosine) / 2


def _in_proportion(value: int, images: int, least: int) -> int:
    """Scale down a value that was chosen for `FULL_STAGE` images. It is never raised."""
    return min(value, max(least, round(value * images / FULL_STAGE)))


class QuarterCosine(Training):
    """Training whose cosine is that of CODA-Prompt's code: a quarter wave, an epoch late."""

    def lr_at(self, epoch: int) -> float:
        if self.schedule != "cosine":
            return super().lr_at(epoch)
        return self.lr * math.cos(0.495 * math.pi * max(epoch - 1, 0) / max(self.epochs - 1, 1))


class StagedTraining(Training):
    """Training whose first stage may differ from the later ones."""

    first_epochs: NonNegativeInt | None = None
    """`epochs` in the first stage, if different."""
    first_lr: PositiveFloat | None = None
    """`lr` in the first stage, if different."""
    first_weight_decay: NonNegativeFloat | None = None
    """`weight_decay` in the first stage, if different."""
    first_milestones: tuple[NonNegativeInt, ...] | None = None
    """`milestones` in the first stage, if different."""
    first_lr_decay: PositiveFloat | None = None
    """`lr_decay` in the first stage, if different."""

    def at(self, stage: int) -> Self:
        """Return the settings for the stage of this index."""
        first = {name: getattr(self, f"first_{name}", None) for name in Training.model_fields}
        changes = {name: value for name, value in first.items() if value is not None}
        return self if stage else self.replace(**changes)


class Optimiser(NamedTensors):
    """torch's fused optimisers, with their state kept by parameter name.

    So it survives saving, and a parameter that grows keeps the state of its old entries.
    """

    def __init__(self, training: Training) -> None:
        super().__init__(steps=torch.tensor(0))
        self.settings = training
        self.steps = 0

    def restored(self) -> None:
        self.steps = int(self.tensors["steps"])

    @torch.no_grad()
    def step(
        self,
        parameters: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        lr: float | Mapping[str, float],
    ) -> None:
        """Update the parameters that have a gradient. The others get no momentum and no decay."""
        if most := self.settings.clip_norm:
            share = (most / nn.utils.get_total_norm(gradients.values())).clamp(max=1)
            gradients = {name: gradient * share for name, gradient in gradients.items()}
        if isinstance(lr, Mapping):
            for rate in set(lr.values()):
                self._move(parameters, {n: g for n, g in gradients.items() if lr[n] == rate}, rate)
        else:
            self._move(parameters, gradients, lr)
        self.steps += 1
        self.tensors["steps"].fill_(self.steps)

    def _move(
        self, parameters: Mapping[str, Tensor], gradients: Mapping[str, Tensor], lr: float
    ) -> None:
        settings = self.settings
        moved = {name: parameters[name] for name in gradients}
        tensors = list(moved.values())
        if not tensors:
            return
        # Fused kernels pair values by their address.
        alike = [
            g if g.stride() == p.stride() else torch.empty_like(p).copy_(g)
            for p, g in zip(tensors, gradients.values(), strict=True)
        ]

        def state(slot: str) -> list[Any]:
            shapes = {name: p.new_empty(()) if slot == "step" else p for name, p in moved.items()}
            return [self.like(f"{name}/{slot}", like) for name, like in shapes.items()]

        # The functions, unlike the classes, do not import torch's compiler, which takes a second.
        shared: dict[str, Any] = {"lr": lr, "weight_decay": settings.weight_decay}
        shared |= {"fused": True, "maximize": False}
        if settings.optimizer == "sgd":
            momenta = state("momentum_buffer") if settings.momentum else [None] * len(alike)
            shared |= {"momentum": settings.momentum, "dampening": 0, "nesterov": False}
            sgd(tensors, alike, momenta, **shared)
        elif settings.optimizer == "adagrad":
            shared |= {"lr_decay": 0, "eps": 1e-10, "fused": tensors[0].is_cpu}
            adagrad(tensors, alike, state("sum"), state("step"), **shared)
        elif settings.optimizer in ("adam", "adamw"):
            shared |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            shared |= {"decoupled_weight_decay": settings.optimizer == "adamw"}
            adam(tensors, alike, state("exp_avg"), state("exp_avg_sq"), [], state("step"), **shared)
        else:
            raise CambiumError(
                f"There is no optimizer {settings.optimizer!r}. "
                f"Choose one of {', '.join(get_args(Optimizer))}."
            )
        # Packed weights and remembered features notice a change by the version counter.
        torch.autograd.graph.increment_version(tensors)
