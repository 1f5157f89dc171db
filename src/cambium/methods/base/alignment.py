"""What the methods share that tune a net on each stage's own classes, and may then align the head.

A softmax over one stage's classes never compares them with the others. Alignment makes up for
that afterwards, on features drawn from the classes' Gaussians.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import StagedTraining
from cambium.engine.trainer import Trainer
from cambium.methods.base.method import Inputs, Method, Need, Scores
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning, require_learnable
from cambium.parts.alignment import Alignment, align
from cambium.parts.gaussians import ClassGaussians
from cambium.parts.heads import CosineHead, LinearHead, keeping_rows, normal_weights
from cambium.parts.losses import local_cross_entropy


class AlignedMethod(Method):
    class Settings(Alignment, Tuning, StagedTraining, Method.Settings):
        epochs: NonNegativeInt = 20
        weight_decay: NonNegativeFloat = 5e-4
        net_lr_scale: NonNegativeFloat = 1.0
        """Multiplies the learning rate of what is tuned in the net."""
        head_lr_scale: PositiveFloat = 1.0
        """Multiplies that of the head."""
        head: Literal["linear", "cosine"] = "linear"
        """The kind of head."""
        scale: PositiveFloat = 20.0
        """Multiplies a cosine head's cosines."""
        margin: NonNegativeFloat = 0.0
        """Taken off the true class's cosine in training."""

    needs = frozenset[Need]({"vit", "boundaries"})
    from_scratch: ClassVar[Mapping[str, Any]] = AS_PUBLISHED
    new_rows: ClassVar[Any] = staticmethod(normal_weights)
    settings: Any
    net: Any
    """From pixels to features, with the parameters to tune."""
    stages: Tensor
    """The stage that brought each class."""

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        width = engine.backbone.width
        self.head: Any = LinearHead(width, initialise=self.new_rows)
        if settings.head == "cosine":
            self.head = CosineHead(width, 0, settings.scale, True, self.new_rows)
        self.aligned = copy.deepcopy(self.head)
        """The head that predicts."""
        self.classes = ClassGaussians(width, settings.spread, settings.centroids)
        self.sizes: list[int] = []

    def check(self, stage: Stage) -> None:
        super().check(stage)
        if not self.settings.align_epochs:
            require_learnable(self.name, stage, self.settings.head_start == "means")

    def grow(self, layout: Layout) -> None:
        self.head.grow(layout.total)
        self.aligned.grow(layout.total)
        self.sizes.append(len(layout.new))
        stages = torch.repeat_interleave(torch.tensor(self.sizes))
        self.register_buffer("stages", stages, persistent=False)

    def learn(self, stage: Stage) -> None:
        settings, engine = self.settings, self.engine
        drifts = settings.drift_radius and settings.align_epochs and stage.index
        before = engine.features(stage.images, self.net) if drifts else None
        encode = partial(engine.features, encoder=self.net)
        settings.start_rows(self.head, stage.images, stage.known, encode)
        with keeping_rows(self.head, stage.absent):
            self.tune(stage)
        if not settings.align_epochs:
            # Nothing else makes the rows of different stages comparable.
            settings.start_rows(self.head, stage.images, stage.known, encode)
        self.settle(stage)
        if not settings.align_epochs:
            return
        features = engine.features(stage.images, self.net)
        if before is not None:
            self.classes.follow(before, features, settings.drift_radius)
        self.classes.add(features, stage.images.labels, stage.index)
        if stage.index:
            align(engine, self.aligned, self.classes, self.sizes, settings)
        if settings.keep_aligned:
            self.head.load_state_dict(self.aligned.state_dict())
        with torch.no_grad():
            self.aligned.weight *= 1 + settings.age_scale * (stage.index - self.stages[:, None])

    def tune(self, stage: Stage) -> None:
        """Trains `net` and `head`. The rows of absent classes are put back afterwards."""
        self.trainer(stage).fit(partial(self.loss, stage.present), stage.images.augmented())

    def settle(self, stage: Stage) -> None:
        """Leaves `net` as it is to be used, and `aligned` as the alignment is to start."""
        self.aligned.load_state_dict(self.head.state_dict())

    def trainer(
        self,
        stage: Stage,
        lr_scales: Mapping[str, float] | None = None,
        whole_batches: bool = False,
        **changes: Any,
    ) -> Trainer:
        s = self.settings.at(stage.index).replace(**changes)
        trained = nn.ModuleDict({"net": self.net, "head": self.head})
        scales = {**(lr_scales or {}), "net.": s.net_lr_scale, "head.": s.head_lr_scale}
        return Trainer(self.engine, trained, s, lr_scales=scales, whole_batches=whole_batches)

    def loss(self, present: list[int], batch: Batch) -> dict[str, Tensor]:
        return {"ce": self.cross_entropy(self.net(batch.pixels), batch.labels, present)}

    def cross_entropy(self, features: Tensor, labels: Tensor, present: list[int]) -> Tensor:
        logits = self.head(features)
        if self.settings.margin and self.settings.head == "cosine":
            margins = self.settings.margin * F.one_hot(labels, logits.shape[1])
            logits = logits - self.settings.scale * margins
        return local_cross_entropy(logits, labels, present)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"features": self.net}

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.aligned(inputs["features"])}
