"""SD-LoRA: earlier stages' low-rank updates keep their direction, and their sizes are learnt anew.

Wu, Piao, Huang, Wang, Li, Pfister, Meng, Ma and Wei, "SD-LoRA: Scalable Decoupled Low-Rank
Adaptation for Class Incremental Learning", ICLR 2025.
"""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cambium.data.stage import Layout
from cambium.engine.core import Engine
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.registry import register
from cambium.parts.heads import uniform_weights
from cambium.parts.low_rank import LowRankUpdates, Pair


class DecoupledUpdates(LowRankUpdates):
    """α_t B_t A_t + Σ_k α_k B_k A_k / (‖B_k‖ ‖A_k‖). Every stage starts all α at `scale`."""

    def grow(self) -> None:
        super().grow()
        self.sizes = nn.Parameter(torch.full((len(self.stages),), self.scale))

    def weight(self, stage: int, pair: Pair) -> Tensor:
        if stage == len(self.stages) - 1:
            return self.sizes[stage]
        up, down = (factor.norm(dim=(1, 2), keepdim=True) for factor in (pair.up, pair.down))
        return self.sizes[stage] / (up * down).clamp(min=1e-12)


@register("sd-lora")
class SDLoRA(AlignedMethod):
    """Adds a low-rank update in each stage, and learns the earlier ones' sizes anew."""

    class Settings(AlignedMethod.Settings):
        lr: PositiveFloat = 0.008
        batch_size: PositiveInt = 128
        weight_decay: NonNegativeFloat = 0.0
        lora_rank: PositiveInt = 10
        """Of each stage's updates of the queries and of the values."""
        lora_scale: PositiveFloat = 0.8
        """Where the updates' sizes start in every stage."""

    new_rows = staticmethod(uniform_weights)

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        rank, scale = settings.lora_rank, settings.lora_scale
        self.net = DecoupledUpdates(engine.backbone, ["q", "v"], rank, scale)

    def grow(self, layout: Layout) -> None:
        super().grow(layout)
        if layout.index:
            self.net.grow()
