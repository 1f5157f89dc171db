"""DER: a new copy of the net for each stage, beside the frozen earlier ones.

Yan, Xie and He, "DER: Dynamically Expandable Representation for Class Incremental Learning",
arXiv 2103.16788. As in PILOT, without the paper's pruning and its retraining of the head.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cambium.data.stage import Layout
from cambium.encoders.image import EncoderSpec
from cambium.engine.core import Engine
from cambium.methods.base.expanding import ExpandingMethod
from cambium.methods.base.registry import register
from cambium.parts.snapshots import trainable_copy


@register("der-expandable")
class ExpandableDER(ExpandingMethod):
    """Adds a whole net for each stage and freezes the earlier ones."""

    def __init__(self, settings: ExpandingMethod.Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.branches = nn.ModuleList()

    def grow(self, layout: Layout) -> None:
        newest = trainable_copy(self.branches[-1] if self.branches else self.engine.backbone.net)
        self.branches.requires_grad_(False).append(newest)
        self.head.grow(layout.total, len(self.branches) * self.engine.backbone.width)

    def features(self, pixels: Tensor) -> Tensor:
        return torch.cat([branch(pixels) for branch in self.branches], 1)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        """One for each branch, so that a frozen branch sees each image only once."""
        return {f"stage {index}": branch for index, branch in enumerate(self.branches)}
