"""MEMO: a shared trunk, and a new last block for each stage.

Zhou, Wang, Ye and Zhan, "A Model or 603 Exemplars: Towards Memory-Efficient Class-Incremental
Learning", arXiv 2205.13218.
"""

from collections.abc import Mapping

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.core import Engine
from cambium.methods.base.exemplar import ExemplarMethod
from cambium.methods.base.registry import register
from cambium.methods.der_expandable import ExpandableDER, fit_with_auxiliary_head
from cambium.nets.splitting import split_last_block
from cambium.parts.heads import LinearHead
from cambium.parts.snapshots import trainable_copy


class Branched(nn.Module):
    """A trunk and several last blocks, whose features are given side by side."""

    def __init__(self, trunk: nn.Module, branch: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk
        self.branches = nn.ModuleList([branch])

    def forward(self, pixels: Tensor) -> Tensor:
        shared = self.trunk(pixels)
        return torch.cat([branch(shared) for branch in self.branches], 1)


@register("memo")
class MEMO(ExemplarMethod):
    """Adds a last block for each stage, on a trunk that only the first stage trains."""

    class Settings(ExpandableDER.Settings):
        epochs: NonNegativeInt = 20
        first_epochs: NonNegativeInt | None = 10
        train_trunk: bool = False
        """Keep training the trunk after the first stage."""
        train_old_branches: bool = False
        """Keep training the branches of earlier stages."""
        pretrained_branch: bool = True
        """Start the first branch from the backbone's last block. PILOT's starts at random."""

    needs = ExemplarMethod.needs | {"new-classes"}
    settings: Settings
    head: LinearHead

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.head = LinearHead(engine.backbone.width)
        trunk, branch = split_last_block(engine.backbone)
        if not settings.pretrained_branch:
            for name, layer in branch.named_modules():
                if hasattr(layer, "reset_parameters") and name != "model.norm":
                    layer.reset_parameters()
        self.net = Branched(trunk, branch)

    def grow(self, layout: Layout) -> None:
        branches = self.net.branches
        if layout.index:
            self.net.trunk.requires_grad_(self.settings.train_trunk)
            branches.requires_grad_(self.settings.train_old_branches)
            branches.append(trainable_copy(branches[-1]))
        self.head.grow(layout.total, len(branches) * self.engine.backbone.width)

    def learn(self, stage: Stage) -> None:
        images = self.memory.with_stage(stage)
        # The head has just become wider, so the old rows start anew too, from the exemplars.
        self.settings.start_rows(self.head, images, 0, self.encode)
        fit_with_auxiliary_head(self, self.net, stage, images, self.settings.auxiliary)
        self.memory.update(stage, self.encode)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"features": self.net}
