"""InfLoRA: each stage's low-rank update reads only directions that earlier stages hardly used.

Liang and Li, "InfLoRA: Interference-Free Low-Rank Adaptation for Continual Learning", CVPR 2024.
"""

from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.engine.optimising import Optimizer, QuarterCosine, Schedule
from cambium.engine.state import VariableState
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.registry import register
from cambium.parts.heads import torch_default
from cambium.parts.low_rank import LowRankUpdates
from cambium.parts.moments import token_moments


@register("inflora")
class InfLoRA(AlignedMethod):
    """Adds a low-rank update in each stage, clear of the earlier stages' inputs."""

    class Settings(AlignedMethod.Settings, QuarterCosine):
        epochs: NonNegativeInt = 20
        batch_size: PositiveInt = 128
        optimizer: Optimizer = "adam"
        lr: PositiveFloat = 5e-4
        weight_decay: NonNegativeFloat = 0.0
        schedule: Schedule = "cosine"
        lora_rank: PositiveInt = 10
        """Of each stage's update of the keys and values."""
        protected: float = Field(0.95, gt=0, le=1)
        """ε₀, the share of the inputs' energy to keep clear of. It rises to 1 over the plan."""

    needs = AlignedMethod.needs | {"plan"}
    new_rows = staticmethod(torch_default)

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        width, depth = engine.backbone.width, engine.backbone.depth
        self.net = LowRankUpdates(engine.backbone, ["kv"], min(settings.lora_rank, width))
        self.bases = VariableState(**{str(block): torch.zeros(width, 0) for block in range(depth)})

    def grow(self, layout: Layout) -> None:
        super().grow(layout)
        if layout.index:
            self.net.grow()
        self.net.stages[-1]["kv"].down.requires_grad_(False)

    def tune(self, stage: Stage) -> None:
        down = self.net.stages[-1]["kv"].down
        for block, (vectors, _) in enumerate(self._unprotected(stage, "before")):
            down[block] = vectors[:, : down.shape[1]].T / 3**0.5
        super().tune(stage)
        assert stage.plan is not None
        least = self.settings.protected
        wanted = least + (1 - least) * stage.index / stage.plan.stages
        for block, (vectors, shares) in enumerate(self._unprotected(stage, "after")):
            short = 1 - shares.sum() + shares.cumsum(0) < wanted
            # The first stage stops one vector before the share is reached, as the authors' does.
            count = int(short.sum()) + bool(1 - shares.sum() < wanted and stage.index)
            basis = self.bases.tensors[str(block)]
            grown = torch.cat([basis, vectors[:, : count if stage.index else max(1, count)]], 1)
            self.bases.tensors[str(block)] = grown[:, : len(basis)].contiguous()

    def _unprotected(self, stage: Stage, phase: str) -> list[tuple[Tensor, Tensor]]:
        """For each block, the left singular vectors of (I - P) S, and their shares of ‖S‖²."""
        net, inserted = self.engine.backbone.net, self.net.insertions()
        moments = token_moments(self.engine, net, inserted, ["norm1"], stage.images, phase)
        found = []
        for (_, block), (_, second) in moments.items():
            second, basis = second.cpu().double(), self.bases.tensors[str(block)].double()
            rest = second - basis @ (basis.T @ second)
            squares, vectors = torch.linalg.eigh(rest @ rest.T)
            found.append((vectors.flip(1).float(), squares.flip(0) / second.square().sum()))
        return found
