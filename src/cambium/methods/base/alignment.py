"""The bases of the methods that tune a net on each stage's own classes, and then align the head.

A softmax over one stage's classes never compares them with the others. Alignment makes up for
that afterwards, on features drawn from the classes' Gaussians.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.loss_output import Loss
from cambium.engine.optimising import Schedule, StagedTraining
from cambium.engine.trainer import Trainer
from cambium.methods.base.method import Inputs, Method, Need, Scores
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning, require_learnable
from cambium.parts.adapters import Adapters, AdapterSettings
from cambium.parts.alignment import Alignment, ClassGaussians, align_classifier
from cambium.parts.heads import CosineHead, LinearHead, keeping_rows, normal_weights
from cambium.parts.losses import local_cross_entropy
from cambium.parts.snapshots import trainable_copy


class AlignedMethod(Method):
    """A tuned net, the head that it trains under, class Gaussians, and a head aligned on them.

    A subclass sets `net`, and writes its `learn` from the steps here. Without `align_epochs` no
    Gaussians are kept, and the trained head predicts.

    Args:
        settings: An instance of the class's `Settings`.
        engine: What it works with.

    Example:
        ```python
        def learn(self, stage):
            before = self.features_before_tuning(stage)
            with self.training_present_rows(stage):
                self.trainer(stage).fit(self.local_loss(stage), stage.images.augmented())
            self.update_gaussians(stage, before)
            self.align_head(stage)
        ```
    """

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

    needs = frozenset[Need]({"boundaries"})
    from_scratch: ClassVar[Mapping[str, Any]] = AS_PUBLISHED
    new_rows = staticmethod(normal_weights)
    """Draws the random weights of a new class's row."""
    settings: Settings
    net: nn.Module
    """From pixels to features, with the parameters to tune."""
    head: LinearHead | CosineHead
    stages: Tensor
    """The stage that brought each class."""

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        width = engine.backbone.width
        self.head = LinearHead(width, initialise=self.new_rows)
        if settings.head == "cosine":
            self.head = CosineHead(width, 0, settings.scale, True, self.new_rows)
        self.aligned = copy.deepcopy(self.head)
        """The head that predicts."""
        self.classes = ClassGaussians(width, settings.spread, settings.centroids)
        self.sizes: list[int] = []
        """The number of new classes in each stage."""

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

    def features_before_tuning(self, stage: Stage) -> Tensor | None:
        """Return the stage's features, if `update_gaussians` will need them to measure drift."""
        drifts = self.settings.drift_radius and self.settings.align_epochs and stage.index
        return self._features(stage.images) if drifts else None

    @contextmanager
    def training_present_rows(self, stage: Stage) -> Iterator[None]:
        """Start the new classes' rows, and let the block train only the present classes' rows.

        Afterwards `aligned` is a copy of the trained head.
        """
        self.settings.start_rows(self.head, stage.images, stage.known, self._features)
        with keeping_rows(self.head, stage.absent):
            yield
        if not self.settings.align_epochs:
            # Nothing else makes the rows of different stages comparable.
            self.settings.start_rows(self.head, stage.images, stage.known, self._features)
        self.aligned.load_state_dict(self.head.state_dict())

    def trainer(
        self,
        stage: Stage,
        lr_scales: Mapping[str, float] | None = None,
        whole_batches: bool = False,
        **changes: Any,
    ) -> Trainer:
        """Return a trainer of `net` and `head`, under the stage's settings with these changes."""
        settings = self.settings.at(stage.index).replace(**changes)
        trained = nn.ModuleDict({"net": self.net, "head": self.head})
        usual = {"net.": settings.net_lr_scale, "head.": settings.head_lr_scale}
        rates = {**(lr_scales or {}), **usual}
        return Trainer(self.engine, trained, settings, lr_scales=rates, whole_batches=whole_batches)

    def cross_entropy(self, features: Tensor, labels: Tensor, present: list[int]) -> Tensor:
        """Return the head's cross-entropy among the `present` classes, with a cosine's margin."""
        logits = self.head(features)
        if self.settings.margin and self.settings.head == "cosine":
            margins = self.settings.margin * F.one_hot(labels, logits.shape[1])
            logits = logits - self.settings.scale * margins
        return local_cross_entropy(logits, labels, present)

    def local_loss(self, stage: Stage) -> Loss:
        """Return the loss whose only term is `cross_entropy` on the net's features."""
        present = stage.present

        def loss(batch: Batch) -> dict[str, Tensor]:
            return {"ce": self.cross_entropy(self.net(batch.pixels), batch.labels, present)}

        return loss

    def update_gaussians(self, stage: Stage, before: Tensor | None) -> None:
        """Move the old means as the features have moved since `before`, and add the stage's."""
        if not self.settings.align_epochs:
            return
        features = self._features(stage.images)
        if before is not None and self.settings.drift_radius:
            self.classes.compensate_drift(before, features, self.settings.drift_radius)
        self.classes.add(features, stage.images.labels, stage.index)

    def align_head(self, stage: Stage) -> None:
        """Train `aligned` on features drawn from the Gaussians of all classes."""
        settings = self.settings
        if not settings.align_epochs:
            return
        if stage.index:
            align_classifier(self.engine, self.aligned, self.classes, self.sizes, settings)
        if settings.keep_aligned:
            self.head.load_state_dict(self.aligned.state_dict())
        with torch.no_grad():
            self.aligned.weight.mul_(1 + settings.age_scale * (stage.index - self.stages[:, None]))

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"features": self.net}

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.aligned(inputs["features"])}

    def _features(self, images: ImageSet) -> Tensor:
        return self.engine.features(images, self.net)


class SnapshotMethod(AlignedMethod):
    """An `AlignedMethod` that keeps each stage's adapter. The next stage goes on from a copy."""

    class Settings(AdapterSettings, AlignedMethod.Settings):
        bottleneck: PositiveInt = 16
        schedule: Schedule = "cosine"
        align_epochs: NonNegativeInt = 30
        align_lr: PositiveFloat = 0.005

    needs = AlignedMethod.needs | {"vit"}

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.snapshots: Any = nn.ModuleList([Adapters.from_settings(engine.backbone, settings)])

    @property
    def net(self) -> Adapters:  # type: ignore[override]
        """The newest adapter."""
        return self.snapshots[-1]

    def grow(self, layout: Layout) -> None:
        super().grow(layout)
        if layout.index:
            self.snapshots.append(trainable_copy(self.net.requires_grad_(False)))

    def stacked_parameters(self, count: int) -> Iterator[Tensor]:
        """Yield each parameter, with the first `count` snapshots along a new first axis."""
        for versions in zip(*(each.parameters() for each in self.snapshots[:count]), strict=True):
            yield torch.stack(versions).detach()
