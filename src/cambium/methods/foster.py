"""FOSTER: a second net learns what the first misses, and both are distilled into one.

Wang, Zhou, Ye and Zhan, "FOSTER: Feature Boosting and Compression for Class-Incremental
Learning", arXiv 2204.04662. As in PILOT, the two nets together predict; the compressed one,
which the next stage starts from, is reported beside them.
"""

from collections.abc import Mapping
from functools import partial
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.trainer import Trainer
from cambium.methods.base.exemplar import ExemplarMethod
from cambium.methods.base.method import Inputs, Scores
from cambium.methods.base.registry import register
from cambium.parts.heads import LinearHead
from cambium.parts.losses import class_balance, distillation
from cambium.parts.snapshots import frozen_copy, trainable_copy


@register("foster")
class FOSTER(ExemplarMethod):
    """Boosts the net with a second one at each stage, then compresses the two into one."""

    class Settings(ExemplarMethod.Settings):
        epochs: NonNegativeInt = 20
        schedule: Literal["constant", "step", "cosine"] = "cosine"
        weight_decay: NonNegativeFloat = 5e-4
        first_weight_decay: NonNegativeFloat | None = None
        memory_size: PositiveInt | None = None
        memory_per_class: PositiveInt | None = 20
        compression_epochs: NonNegativeInt | None = None
        """`epochs` of the compression, if different."""
        temperature: PositiveFloat = 2.0
        """Softens both sides of both distillations."""
        distillation: NonNegativeFloat = 1.0
        """The weight of the old net's teaching during boosting."""
        boosting_beta: float = Field(0.96, ge=0, lt=1)
        """How strongly boosting balances the classes."""
        compression_beta: float = Field(0.97, ge=0, lt=1)
        """How strongly compression balances the classes."""
        isolate_new_rows: bool = False
        """New classes' rows ignore the old net's features."""
        align_boosted: bool = False
        """Scale the boosted head's new rows to the norm of the old."""
        align_compressed: bool = False
        """The same for the compressed head."""
        align_factor: PositiveFloat = 1.0
        """Raised to old classes / new classes, it multiplies both alignments."""

    needs = ExemplarMethod.needs | {"new-classes"}
    settings: Settings
    head: LinearHead

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        # In the first stage one net and head are both the boosted model and the compressed one.
        self.compressed = engine.backbone.trainable_copy()
        self.head = self.compressed_head = LinearHead(engine.backbone.width)
        self.branches = nn.ModuleList([self.compressed])

    def grow(self, layout: Layout) -> None:
        if layout.index:
            old = self.compressed.requires_grad_(False)
            self.branches = nn.ModuleList([old, trainable_copy(old)])
            self.compressed = trainable_copy(old)
            self.head = trainable_copy(self.compressed_head)
            self.head.grow(layout.total, 2 * self.engine.backbone.width)
        self.compressed_head.grow(layout.total)

    def learn(self, stage: Stage) -> None:
        images = self.memory.with_stage(stage)
        # The boosted head has just become wider, so its old rows start anew too.
        self.settings.start_rows(self.head, images, 0, self._encode_boosted)
        if stage.known:
            encode = partial(self.engine.features, encoder=self.branches[0])
            self.settings.start_rows(self.compressed_head, images, stage.known, encode)
            self._boost(stage, images.augmented())
            self._compress(stage, images.augmented())
        else:
            trainer = Trainer(self.engine, self, self.settings.at(0))
            trainer.fit(self._first_loss, images.augmented())
        self.memory.update(stage, self._encode_boosted)

    def _first_loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"ce": F.cross_entropy(self.head(self._features(batch)), batch.labels)}

    def _boost(self, stage: Stage, images: ImageSet) -> None:
        """Train the new branch and the wide head, beside the frozen old branch."""
        settings = self.settings
        width = self.engine.backbone.width
        old = slice(stage.known)
        balance = self._balance(images, settings.boosting_beta)
        old_head = frozen_copy(self.compressed_head)
        new_head = LinearHead(width, stage.total).to(self.engine.device)
        if settings.head_start == "means":
            new_head.load_state_dict(self.compressed_head.state_dict())
            # Such rows add much the same to every logit, and dividing that by `balance` would
            # outweigh the differences between the classes.
            with torch.no_grad():
                self.head.weight.sub_(self.head.weight.mean(0))

        def isolate() -> None:
            if settings.isolate_new_rows:
                self.head.weight.detach()[stage.known :, :width] = 0

        def loss(batch: Batch) -> dict[str, Tensor]:
            features = self._features(batch)
            logits = self.head(features)
            teacher_logits = old_head(features[:, :width])[:, old]
            kd = distillation(logits[:, old], teacher_logits, settings.temperature)
            return {
                "ce": F.cross_entropy(logits / balance, batch.labels),
                "new branch": F.cross_entropy(new_head(features[:, width:]), batch.labels),
                "kd": settings.distillation * kd,
            }

        trained = nn.ModuleList([self.branches, self.head, new_head])
        isolate()
        for _ in Trainer(self.engine, trained, settings, "boosting").steps(loss, images):
            isolate()
        self.branches.requires_grad_(False)
        if settings.align_boosted:
            self._align(self.head, stage)

    def _compress(self, stage: Stage, images: ImageSet) -> None:
        """Distil the boosted model into the single net that the next stage starts from."""
        settings = self.settings
        tau = settings.temperature
        balance = self._balance(images, settings.compression_beta)
        student = nn.Sequential(self.compressed, self.compressed_head)

        def loss(batch: Batch) -> dict[str, Tensor]:
            with torch.no_grad():  # the targets are ∝ balance ⊙ softmax(z / τ)
                teacher_logits = self.head(self._features(batch)) + tau * balance.log()
            return {"kd": distillation(student(batch.pixels), teacher_logits, tau)}

        training = settings.replace(weight_decay=0)
        if settings.compression_epochs is not None:
            training = training.replace(epochs=settings.compression_epochs)
        Trainer(self.engine, student, training, "compression").fit(loss, images)
        if settings.align_compressed:
            self._align(self.compressed_head, stage)

    def _balance(self, images: ImageSet, beta: float) -> Tensor:
        return class_balance(torch.tensor(images.labels).bincount(), beta).to(self.engine.device)

    def _align(self, head: LinearHead, stage: Stage) -> None:
        head.align(stage.known, self.settings.align_factor ** (stage.known / len(stage.new)))

    def _features(self, batch: Batch) -> Tensor:
        return torch.cat([branch(batch.pixels) for branch in self.branches], 1)

    def _encode_boosted(self, images: ImageSet) -> Tensor:
        return torch.cat([self.engine.features(images, branch) for branch in self.branches], 1)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        branches = {f"branch {index}": branch for index, branch in enumerate(self.branches)}
        return branches | {"compressed": self.compressed}

    def forward(self, inputs: Inputs) -> Scores:
        boosted = {name: features for name, features in inputs.items() if name != "compressed"}
        return super().forward(boosted) | {"compressed": self.compressed_head(inputs["compressed"])}
