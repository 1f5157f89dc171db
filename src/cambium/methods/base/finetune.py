"""The base class of the methods that fine-tune one net under one head."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal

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
from cambium.methods.base.method import Inputs, Method, Need, Scores
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning, require_learnable
from cambium.metrics import stage_of_classes
from cambium.nets import kernels
from cambium.parts.head_init import ImprintableHead
from cambium.parts.heads import LinearHead, keeping_rows
from cambium.parts.snapshots import frozen_copy

Softmax = Literal["current", "seen", "all"]


class NetMethod(Method):
    """A method with a trainable copy of the backbone and a head. A subclass implements `learn`.

    Args:
        settings: An instance of the class's `Settings`.
        engine: What it works with.
        head: A head without classes. By default it is a `LinearHead`.

    Example:
        ```python
        class Plain(NetMethod):
            def learn(self, stage):
                self.trainer(stage).fit(self.plain_loss, stage.images.augmented())
        ```
    """

    class Settings(Tuning, StagedTraining, Method.Settings):
        epochs: NonNegativeInt = 20
        batch_size: PositiveInt = 128
        lr: PositiveFloat = 1e-3
        softmax: Softmax = "seen"
        """The classes in training: the image's own stage's, all seen, or the planned ones too."""
        keep_optimizer: bool = False
        """Carry the optimiser's momentum from stage to stage, and save it."""

        def head_size(self, layout: Layout) -> int:
            """Return the number of the head's rows, which under `all` include the planned ones."""
            planned = layout.plan.classes if layout.plan and self.softmax == "all" else 0
            return max(layout.total, planned)

    needs = frozenset[Need]({"boundaries"})
    from_scratch = AS_PUBLISHED | {"lr": 0.03}
    settings: Settings
    groups: Tensor
    """Classes of one group share a `current` softmax: the stage that brought each."""

    def __init__(
        self, settings: Settings, engine: Engine, head: ImprintableHead | None = None
    ) -> None:
        super().__init__(settings, engine)
        self.net = engine.backbone.trainable_copy()
        self.head = head or LinearHead(engine.backbone.width)
        self.optimiser = Optimiser(settings) if settings.keep_optimizer else None
        self.totals: list[int] = []  # the number of classes after each stage
        self._started_stage: int | None = None
        self.register_buffer("groups", torch.zeros(0, dtype=torch.int64), persistent=False)

    @property
    def starts_at_means(self) -> bool:
        """Whether new rows start at their means before a stage is trained."""
        return self.settings.starts_at_means(self.engine) and isinstance(self.head, ImprintableHead)

    def check(self, stage: Stage) -> None:
        super().check(stage)
        if self.settings.softmax == "current":
            require_learnable(self.name, stage, self.starts_at_means)

    def grow(self, layout: Layout) -> None:
        self.head.grow(self.settings.head_size(layout))
        self.totals.append(layout.total)
        self.groups = torch.from_numpy(stage_of_classes(self.totals))

    def restart(self) -> None:
        """Return to the backbone's first weights, under a new linear head."""
        classes = self.output_count
        self.net = self.engine.backbone.trainable_copy()
        self.head = LinearHead(self.engine.backbone.width, classes).to(self.engine.device)
        self.optimiser = self.optimiser and Optimiser(self.settings)

    def start_rows(self, images: ImageSet, known: int) -> None:
        """Start the head's rows from `known` on, as `head_start` says."""
        self._started_stage = self.engine.stage
        if self.starts_at_means:
            self.settings.start_rows(self.head, images, known, self.encode)

    def trainer(
        self, stage: Stage, phase: str = "train", *, start_rows: bool = True, **changes: Any
    ) -> Trainer:
        """Make a trainer of the net and the head.

        Args:
            stage: The stage to learn.
            phase: Names this training in the history.
            start_rows: Whether to start the new classes' rows, unless this stage has done so.
            **changes: Settings that differ in this phase, such as `epochs`.

        Returns:
            A trainer under the stage's settings.
        """
        if start_rows and self._started_stage != stage.index:
            self.start_rows(stage.images, stage.known)
        self.groups[stage.present] = stage.index  # an old class that recurs joins the new ones
        training = self.settings.at(stage.index).replace(**changes)
        return Trainer(self.engine, self, training, phase, self.optimiser)

    def sparing_other_heads(self, stage: Stage) -> AbstractContextManager[None]:
        """Restore the rows of absent classes after the block, if the softmax is `current`."""
        return keeping_rows(self.head, stage.absent if self.settings.softmax == "current" else [])

    def teacher(self) -> nn.Module:
        """Return a frozen copy of the net and the head, which maps pixels to logits."""
        return frozen_copy(nn.Sequential(self.net, self.head))

    def logits(self, pixels: Tensor) -> Tensor:
        """Run the net and the head."""
        return self.head(self.net(pixels))

    def mask_other_stages(self, logits: Tensor, labels: Tensor, fill: float = -torch.inf) -> Tensor:
        """Return the logits, with `fill` for the classes outside each image's softmax."""
        if self.settings.softmax != "current":
            return logits
        return logits.masked_fill(self.groups[labels, None] != self.groups, fill)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy over the classes that the `softmax` setting names."""
        return F.cross_entropy(self.mask_other_stages(logits, labels), labels)

    def plain_loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss of plain fine-tuning."""
        return {"ce": self.cross_entropy(self.logits(batch.pixels), batch.labels)}

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"features": self.net}

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.head(inputs["features"])[:, : self.totals[-1]]}

    def scores_now(self, pixels: Tensor) -> Scores:
        """Score a batch in the middle of a stage."""
        with torch.no_grad(), kernels.computing_in(self.engine.hardware.dtype):
            return {"head": self.logits(pixels)[:, : self.totals[-1]]}

    @property
    def output_count(self) -> int:
        """The number of the head's rows, planned classes included."""
        return len(self.head.weight)

    def outputs(self, images: ImageSet) -> Tensor:
        """Return the logits of all the head's rows, on the CPU."""
        return current_logits(self.engine, self.net, self.head, images)


@torch.no_grad()
def current_logits(engine: Engine, net: nn.Module, head: nn.Module, images: ImageSet) -> Tensor:
    """Return the logits of a net that is still in training, on the CPU. Nothing is cached."""
    features = engine.features(images, net, remember=False)
    return head(features.to(engine.device)).cpu()
