"""Optimiser settings, learning-rate schedules, and optimiser state that can be saved."""

import math
from collections.abc import Mapping
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cambium.engine.state import VariableState
from cambium.settings import Settings


class Training(Settings):
    """A trained method's settings extend these and change the defaults."""

    epochs: NonNegativeInt = 1
    """Passes over a stage's images."""
    batch_size: PositiveInt = 32
    """Images per optimiser step."""
    drop_last: bool = False
    """Leave out each epoch's last, smaller batch, unless it is the only one."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The optimiser."""
    lr: PositiveFloat = 0.01
    """The learning rate at the first epoch."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's momentum."""
    weight_decay: NonNegativeFloat = 0.0
    """Applies to every trained tensor."""
    schedule: Literal["constant", "step", "cosine"] = "constant"
    """How the learning rate changes from epoch to epoch."""
    milestones: tuple[NonNegativeInt, ...] = ()
    """The epochs at which `step` multiplies the rate by `lr_decay`."""
    lr_decay: PositiveFloat = 0.1
    """See `milestones`."""
    min_lr: NonNegativeFloat = 0.0
    """Where `cosine` ends."""

    def lr_at(self, epoch: int) -> float:
        if self.schedule == "step":
            return self.lr * self.lr_decay ** sum(epoch >= m for m in self.milestones)
        if self.schedule == "cosine":
            cosine = math.cos(math.pi * epoch / max(1, self.epochs))
            return self.min_lr + (self.lr - self.min_lr) * (1 + cosine) / 2
        return self.lr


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
        first = {name: getattr(self, f"first_{name}", None) for name in Training.model_fields}
        changes = {name: value for name, value in first.items() if value is not None}
        return self if stage else self.replace(**changes)


class Optimiser(VariableState):
    """torch's fused optimisers, with their state kept by parameter name.

    So it survives saving, and a parameter that grows keeps the state of its old entries.
    """

    def __init__(self, training: Training) -> None:
        super().__init__(steps=torch.tensor(0))
        self.settings = training
        self.restored()

    def restored(self) -> None:
        self._torch: torch.optim.Optimizer | None = None
        self._built_for: list[tuple[str, int, torch.Size]] = []

    @property
    def steps(self) -> int:
        return int(self.tensors["steps"])

    def step(
        self, parameters: Mapping[str, nn.Parameter], gradients: Mapping[str, Tensor], lr: float
    ) -> None:
        """Parameters without a gradient stay as they are: no momentum, no decay."""
        identity = [(name, id(p), p.shape) for name, p in parameters.items()]
        if self._torch is None or identity != self._built_for:
            self._torch, self._built_for = self._build(parameters), identity
        self._torch.param_groups[0]["lr"] = lr
        for name, gradient in gradients.items():
            parameter = parameters[name]
            alike = gradient.stride() == parameter.stride()  # fused kernels pair by address
            parameter.grad = gradient if alike else torch.empty_like(parameter).copy_(gradient)
        self._torch.step()
        self._torch.zero_grad()
        # Packed weights and remembered features notice a change by the version counter.
        torch.autograd.graph.increment_version([parameters[name] for name in gradients])
        self.tensors["steps"] += 1

    def _build(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        settings = self.settings
        kind, slots, options = {
            "sgd": (torch.optim.SGD, ["momentum_buffer"], {"momentum": settings.momentum}),
            "adam": (torch.optim.Adam, ["step", "exp_avg", "exp_avg_sq"], {}),
            "adamw": (torch.optim.AdamW, ["step", "exp_avg", "exp_avg_sq"], {}),
        }[settings.optimizer]
        built: torch.optim.Optimizer = kind(
            parameters.values(), weight_decay=settings.weight_decay, fused=True, **options
        )
        for name, parameter in parameters.items():
            for slot in slots if options.get("momentum") != 0 else ():
                fresh = parameter.new_zeros(()) if slot == "step" else torch.zeros_like(parameter)
                if (old := self.tensors.get(f"{name}/{slot}")) is not None:
                    fresh[tuple(map(slice, old.shape))] = old
                built.state[parameter][slot] = self.tensors[f"{name}/{slot}"] = fresh
        return built
