"""What the methods share that train one net under one head."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Optimiser, StagedTraining
from cambium.engine.trainer import Trainer
from cambium.methods.base.method import Inputs, Method, Need, Offer, Scores
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning, require_learnable
from cambium.metrics import stage_of_classes
from cambium.nets import kernels
from cambium.parts.head_init import ImprintableHead
from cambium.parts.heads import LinearHead, keeping_rows
from cambium.parts.snapshots import frozen_copy

Softmax = Literal["current", "seen", "all"]


class NetMethod(Method):
    class Settings(Tuning, StagedTraining, Method.Settings):
        epochs: NonNegativeInt = 20
        batch_size: PositiveInt = 128
        lr: PositiveFloat = 1e-3
        softmax: Softmax = "seen"
        """The classes in training: the image's own stage's, all seen, or the planned ones too."""
        keep_optimizer: bool = False
        """Carry the optimiser's momentum from stage to stage, and save it."""

    needs = frozenset[Need]({"boundaries"})
    offers = frozenset[Offer]({"online-scoring"})
    from_scratch: ClassVar[Mapping[str, Any]] = {**AS_PUBLISHED, "lr": 0.03}
    settings: Settings
    groups: Tensor
    """Classes of one group share a `current` softmax: the stage that brought each."""

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.net, self.head = engine.backbone.trainable_copy(), self.new_head()
        self.optimiser = Optimiser(settings) if settings.keep_optimizer else None
        self.totals: list[int] = []
        self._started_stage: int | None = None
        self.register_buffer("groups", torch.zeros(0, dtype=torch.int64), persistent=False)

    def new_head(self) -> Any:
        return LinearHead(self.engine.backbone.width)

    @property
    def starts_at_means(self) -> bool:
        """Whether new rows start at their means before a stage is trained.

        They cannot while a benchmark scores online, where no label may be used before its batch.
        """
        fits = isinstance(self.head, ImprintableHead)
        return self.settings.head_start == "means" and fits and not self.engine.is_scored_online

    def check(self, stage: Stage) -> None:
        super().check(stage)
        if self.settings.softmax == "current":
            require_learnable(self.name, stage, self.starts_at_means)

    def grow(self, layout: Layout) -> None:
        planned = layout.plan.classes if layout.plan and self.settings.softmax == "all" else 0
        self.head.grow(max(layout.total, planned))
        self.totals.append(layout.total)
        self.groups = torch.from_numpy(stage_of_classes(self.totals))

    def restart(self) -> None:
        """Returns to the backbone's first weights, under a new head."""
        classes = self.output_count
        self.net, self.head = self.engine.backbone.trainable_copy(), self.new_head()
        self.head.to(self.engine.device).grow(classes)
        self.optimiser = self.optimiser and Optimiser(self.settings)

    def start_rows(self, images: ImageSet, known: int) -> None:
        """Start the head's rows from `known` on, as `head_start` says."""
        self._started_stage = self.engine.stage
        if self.starts_at_means:
            self.settings.start_rows(self.head, images, known, self.encode)

    def trainer(self, stage: Stage, phase: str = "train", **changes: Any) -> Trainer:
        """Make a trainer for the stage. The first call also starts the new classes' rows."""
        if self._started_stage != stage.index:
            self.start_rows(stage.images, stage.known)
        self.groups[stage.present] = stage.index  # an old class that recurs joins the new ones
        training = self.settings.at(stage.index).replace(**changes)
        return Trainer(self.engine, self, training, phase, self.optimiser)

    def sparing_other_heads(self, stage: Stage) -> AbstractContextManager[None]:
        """Under `current`, the rows of absent classes leave the block as they entered it."""
        absent = torch.full((self.output_count,), self.settings.softmax == "current")
        absent[stage.present] = False
        return keeping_rows(self.head, absent)

    def teacher(self) -> nn.Module:
        """From pixels to logits, as the net is now."""
        return frozen_copy(nn.Sequential(self.net, self.head))

    def logits(self, pixels: Tensor) -> Tensor:
        return self.head(self.net(pixels))

    def competing(self, logits: Tensor, labels: Tensor, others: float = -torch.inf) -> Tensor:
        """The logits, with `others` for the classes outside each image's softmax."""
        if self.settings.softmax != "current":
            return logits
        return logits.masked_fill(self.groups[labels, None] != self.groups, others)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.competing(logits, labels), labels)

    def plain_loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"ce": self.cross_entropy(self.logits(batch.pixels), batch.labels)}

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"features": self.net}

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.head(inputs["features"])[:, : self.totals[-1]]}

    @torch.no_grad()
    def scores_now(self, pixels: Tensor) -> Scores:
        with kernels.computing_in(self.engine.hardware.dtype):
            return {"head": self.logits(pixels)[:, : self.totals[-1]]}

    @property
    def output_count(self) -> int:
        return len(self.head.weight)

    @torch.no_grad()
    def outputs(self, images: ImageSet) -> Tensor:
        features = self.engine.features(images, self.net, remember=False)
        return self.head(features.to(self.engine.device)).cpu()
