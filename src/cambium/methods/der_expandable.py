"""DER: a new copy of the net for each stage, beside the frozen earlier ones.

Yan, Xie and He, "DER: Dynamically Expandable Representation for Class Incremental Learning",
arXiv 2103.16788. As in PILOT, without the paper's pruning and its retraining of the head.
"""

from collections.abc import Callable, Mapping

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.trainer import Trainer
from cambium.methods.base.exemplar import ExemplarMethod
from cambium.methods.base.registry import register
from cambium.parts.heads import LinearHead
from cambium.parts.losses import old_or_which_new
from cambium.parts.snapshots import trainable_copy


@register("der-expandable")
class ExpandableDER(ExemplarMethod):
    """Adds a whole net for each stage and freezes the earlier ones."""

    class Settings(ExemplarMethod.Settings):
        epochs: NonNegativeInt = 10
        auxiliary: NonNegativeFloat = 1.0
        """The weight of the loss that makes the newest branch tell the new classes apart."""

    needs = ExemplarMethod.needs | {"new-classes"}
    settings: Settings
    head: LinearHead

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.head = LinearHead(engine.backbone.width)
        self.branches = nn.ModuleList()

    def grow(self, layout: Layout) -> None:
        newest = trainable_copy(self.branches[-1] if self.branches else self.engine.backbone.net)
        self.branches.requires_grad_(False).append(newest)
        self.head.grow(layout.total, len(self.branches) * self.engine.backbone.width)

    def learn(self, stage: Stage) -> None:
        images = self.memory.with_stage(stage)
        # The head has just become wider, so the old rows start anew too, from the exemplars.
        self.settings.start_rows(self.head, images, 0, self.encode)
        fit_with_auxiliary_head(self, self._features, stage, images, self.settings.auxiliary)
        self.memory.update(stage, self.encode)

    def _features(self, pixels: Tensor) -> Tensor:
        return torch.cat([branch(pixels) for branch in self.branches], 1)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        """Return one for each branch, so that a frozen branch sees each image only once."""
        return {f"stage {index}": branch for index, branch in enumerate(self.branches)}


def fit_with_auxiliary_head(
    method: ExemplarMethod,
    net: Callable[[Tensor], Tensor],
    stage: Stage,
    images: ImageSet,
    weight: float,
) -> None:
    """Train the method, with a temporary head on the newest branch that counts `weight` times.

    `net` returns all branches' features side by side, the oldest first.
    """
    engine = method.engine
    width = engine.backbone.width
    auxiliary = LinearHead(width, len(stage.new) + 1).to(engine.device)
    if method.settings.head_start == "means":
        nn.init.zeros_(auxiliary.weight)  # random rows would bend the branch towards them

    def loss(batch: Batch) -> dict[str, Tensor]:
        features = net(batch.pixels)
        terms = {"ce": F.cross_entropy(method.head(features), batch.labels)}
        if stage.known:
            targets = old_or_which_new(batch.labels, stage.known)
            terms["auxiliary"] = weight * F.cross_entropy(auxiliary(features[:, -width:]), targets)
        return terms

    trained = nn.ModuleDict({"method": method, "auxiliary": auxiliary})
    Trainer(engine, trained, method.settings.at(stage.index)).fit(loss, images.augmented())
