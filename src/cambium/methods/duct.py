"""DUCT: each stage tunes the pre-trained net anew, and the changes of all stages are added up.

Zhou, Cai, Ye, Zhang and Zhan, "Dual Consolidation for Pre-Trained Model-Based Domain-Incremental
Learning", arXiv 2410.00911; as PILOT carries it over to new classes.
"""

from collections.abc import Mapping

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import StagedTraining, Training
from cambium.engine.trainer import Trainer
from cambium.heads.statistics import ClassStatistics
from cambium.methods.base.method import Inputs, Method, Need, Scores
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning, require_learnable
from cambium.parts.head_init import transport_plan
from cambium.parts.heads import CosineHead, cosine, keeping_rows
from cambium.parts.losses import local_cross_entropy


@register("duct")
class DUCT(Method):
    """Adds up the stages' changes to the net, and mixes new rows of the head into the old."""

    class Settings(Tuning, StagedTraining, Method.Settings):
        epochs: NonNegativeInt = 10
        lr: PositiveFloat = 0.1
        batch_size: PositiveInt = 128
        weight_decay: NonNegativeFloat = 5e-4
        net_lr_scale: PositiveFloat = 0.01
        """Multiplies the learning rate of the net."""
        slow_epochs: NonNegativeInt = 5
        """The first so many epochs of a phase have a third of the rate."""
        merge: NonNegativeFloat = 0.25
        """The share of a stage's change that is kept, if its class means have not moved."""
        head_epochs: NonNegativeInt = 5
        """Then the head trains alone, on one augmented view of each image."""
        head_lr: PositiveFloat = 1e-3
        """The learning rate for that."""
        transport: float = Field(0.05, ge=0, le=1)
        """η, the share of an old row that is replaced by the new rows of similar classes."""
        sinkhorn: PositiveFloat = 0.02
        """The entropic regularisation of that transport."""

        def lr_at(self, epoch: int) -> float:
            return super().lr_at(epoch) / (3 if epoch < self.slow_epochs else 1)

    needs = frozenset[Need]({"boundaries"})
    from_scratch = AS_PUBLISHED | {"transport": 0.25}
    settings: Settings
    mixed: Tensor
    """The head's rows after the transport."""

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        width = engine.backbone.width
        self.net = engine.backbone.trainable_copy().requires_grad_(False)
        self.head = CosineHead(width)
        self.pretrained = ClassStatistics(width)
        """The class means under the untouched backbone."""
        self.register_buffer("mixed", torch.zeros(0, width))
        self.earlier: list[range] = []

    def check(self, stage: Stage) -> None:
        super().check(stage)
        require_learnable(self.name, stage, self.settings.head_start == "means")

    def grow(self, layout: Layout) -> None:
        self.head.grow(layout.total)
        self.pretrained.grow(layout.total)
        self.mixed = F.pad(self.mixed, (0, 0, 0, len(layout.new)))
        self.earlier.append(layout.new)

    def learn(self, stage: Stage) -> None:
        engine = self.engine
        settings = self.settings.at(stage.index)
        self.pretrained.add(engine.features(stage.images), stage.images.labels)
        settings.start_rows(self.head, stage.images, stage.known, engine.features)
        tuned = engine.backbone.trainable_copy()
        self._train(stage, tuned, stage.images.augmented(), settings, "train")
        self._merge(tuned, stage)
        # The rows were trained for the tuned net, of which the merged one has only a share.
        settings.start_rows(self.head, stage.images, stage.known, self.encode)
        if settings.head_epochs:
            features = engine.augmented_features(self.net, stage.images, "head")
            head_alone = settings.replace(epochs=settings.head_epochs, lr=settings.head_lr)
            self._train(stage, nn.Identity(), features, head_alone, "head")
        self._transport(stage)

    def _train(
        self, stage: Stage, net: nn.Module, data: ImageSet | Batch, training: Training, phase: str
    ) -> None:
        """Train `net`, and the head's rows of the stage's classes."""
        present = stage.present
        whole = nn.Sequential(net, self.head)

        def loss(batch: Batch) -> dict[str, Tensor]:
            return {"ce": local_cross_entropy(whole(batch.pixels), batch.labels, present)}

        lr_scales = {"0.": self.settings.net_lr_scale}
        with keeping_rows(self.head, stage.absent):
            Trainer(self.engine, whole, training, phase, lr_scales=lr_scales).fit(loss, data)

    @torch.no_grad()
    def _merge(self, tuned: nn.Module, stage: Stage) -> None:
        """Add a share of the tuned net's change: the less, the further it has moved the means."""
        moved = self.engine.augmented_features(tuned, stage.images, "similarity")
        sums = F.one_hot(moved.labels).T.float() @ moved.pixels
        kept = F.cosine_similarity(sums[stage.present].cpu(), self.pretrained.means[stage.present])
        nets = (self.net, tuned, self.engine.backbone.net)
        for merged, after, before in zip(*(net.parameters() for net in nets), strict=True):
            merged.add_(after - before, alpha=self.settings.merge * float(kept.mean()))

    @torch.no_grad()
    def _transport(self, stage: Stage) -> None:
        """Mix the new rows into those of similar old classes, by optimal transport."""
        settings = self.settings
        means = self.pretrained.means
        rows = self.head.weight[stage.present]
        for classes in self.earlier[:-1]:
            if old := sorted({*classes} - {*stage.present}):
                plan = transport_plan(means[stage.present], means[old], settings.sinkhorn, norm=2)
                mixtures = F.normalize(plan, p=1, dim=0).to(rows).T @ rows
                self.mixed[old] = self.mixed[old].lerp(mixtures, settings.transport)
        self.mixed[stage.present] = rows

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"features": self.net}

    def forward(self, inputs: Inputs) -> Scores:
        mixed = self.head.scale * cosine(inputs["features"], self.mixed)
        return {"head": mixed, "without transport": self.head(inputs["features"])}
