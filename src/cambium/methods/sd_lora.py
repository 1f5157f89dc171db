"""SD-LoRA: earlier stages' low-rank updates keep their direction, and their sizes are learnt anew.

Wu, Piao, Huang, Wang, Li, Pfister, Meng, Ma and Wei, "SD-LoRA: Scalable Decoupled Low-Rank
Adaptation for Class Incremental Learning", ICLR 2025.
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.registry import register
from cambium.parts.heads import uniform_weights
from cambium.parts.lora import LoRA, LoRAFactors, LoRATarget

TARGETS: list[LoRATarget] = ["q", "v"]


class DecoupledLoRA(LoRA):
    """α_t B_t A_t + Σ_k α_k B_k A_k / (‖B_k‖ ‖A_k‖). Every stage starts all α at `scale`."""

    def grow(self) -> None:
        super().grow()
        self.sizes = nn.Parameter(torch.full((len(self.stages),), self.scale))

    def weight(self, stage: int, factors: LoRAFactors) -> Tensor:
        if stage == len(self.stages) - 1:
            return self.sizes[stage]
        up, down = (each.norm(dim=(1, 2), keepdim=True) for each in (factors.up, factors.down))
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

    needs = AlignedMethod.needs | {"vit"}
    new_rows = staticmethod(uniform_weights)
    net: DecoupledLoRA

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.net = DecoupledLoRA(engine.backbone, TARGETS, settings.lora_rank, settings.lora_scale)

    def grow(self, layout: Layout) -> None:
        super().grow(layout)
        if layout.index:
            self.net.grow()

    def learn(self, stage: Stage) -> None:
        before = self.features_before_tuning(stage)
        # This trains the newest B A, and the sizes α of all updates.
        with self.training_present_rows(stage):
            self.trainer(stage).fit(self.local_loss(stage), stage.images.augmented())
        # The paper has no alignment, so these do nothing unless `align_epochs` is given.
        self.update_gaussians(stage, before)
        self.align_head(stage)
