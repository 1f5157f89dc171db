"""MOS: an adapter for each stage, held near the earlier ones; each image finds its own.

Sun, Zhou, Zhao, Gan, Zhan and Ye, "MOS: Model Surgery for Pre-Trained Model-Based
Class-Incremental Learning", arXiv 2412.09441. The merge is the paper's, once a step. The authors'
code also merges in every forward pass, so that testing changes the model.
"""

from collections.abc import Mapping

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.heads.statistics import ClassStatistics
from cambium.methods.base.alignment import SnapshotMethod
from cambium.methods.base.method import Inputs, Scores
from cambium.methods.base.registry import register
from cambium.parts.heads import cosine

TEMPERATURE = 0.8
ROUNDS = 4


@register("mos")
class MOS(SnapshotMethod):
    """Keeps an adapter for each stage; an image moves to that of the class it is given."""

    class Settings(SnapshotMethod.Settings):
        lr: PositiveFloat = 0.03
        batch_size: PositiveInt = 48
        head_lr_scale: PositiveFloat = 0.1
        align_samples: PositiveInt = 240
        merge: float = Field(0.1, ge=0, le=1)
        """After each step the adapter moves this far towards the mean of the earlier ones."""
        contrast: NonNegativeFloat = 0.1
        """The weight of the term that keeps features from each other and from the old means."""
        ensemble: bool = True
        """Add the probabilities of the class means under the first adapter."""

    reads_pixels = True
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.first = ClassStatistics(engine.backbone.width)
        """The class means under the first adapter."""

    def grow(self, layout: Layout) -> None:
        super().grow(layout)
        self.first.grow(layout.total)

    def learn(self, stage: Stage) -> None:
        present = stage.present
        old_means = self.classes.means.to(self.engine.device)

        def loss(batch: Batch) -> dict[str, Tensor]:
            features = self.net(batch.pixels)
            rows = torch.cat([old_means, features])
            apart = -F.log_softmax(rows @ rows.T / TEMPERATURE, 1).diagonal().mean()
            ce = self.cross_entropy(features, batch.labels, present)
            return {"ce": ce, "contrast": self.settings.contrast * apart}

        earlier = [stack.mean(0) for stack in self.stacked_parameters(stage.index)]
        before = self.features_before_tuning(stage)
        with self.training_present_rows(stage):
            trainer = self.trainer(stage, whole_batches=self.settings.contrast > 0)
            for _ in trainer.steps(loss, stage.images.augmented()):
                with torch.no_grad():
                    for parameter, mean in zip(self.net.parameters(), earlier, strict=False):
                        parameter.lerp_(mean, self.settings.merge)
        self.first.add(self.engine.features(stage.images, self.snapshots[0]), stage.images.labels)
        self.update_gaussians(stage, before)
        self.align_head(stage)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        """Return the first adapter, or all for an export, since a traced graph cannot branch."""
        count = len(self.snapshots) if torch.compiler.is_exporting() else 1
        return {f"adapter {index}": self.snapshots[index] for index in range(count)}

    def forward(self, inputs: Inputs) -> Scores:
        """Score each image again and again, under the adapter of the class that it was given."""
        features = torch.stack([value for name, value in inputs.items() if name != "pixels"], 1)
        adapters = len(self.snapshots)
        images = torch.arange(len(features), device=features.device)
        # (images, adapters, classes). An adapter is run only on the images that reach it.
        logits = F.pad(self.aligned(features), (0, 0, 0, adapters - features.shape[1]))
        done = torch.zeros_like(logits[:, :, 0], dtype=torch.bool)
        scores = cosines = cosine(features[:, 0], self.first.means.to(features))
        for _ in range(ROUNDS):
            chosen = self.stages[scores.argmax(1)]
            for index in range(features.shape[1], adapters):
                if (rows := (chosen == index) & ~done[:, index]).any():
                    adapted = self.snapshots[index](inputs["pixels"][rows])
                    logits[rows, index] = self.aligned(adapted)
                    done[rows, index] = True
            scores = logits[images, chosen]
        if not self.settings.ensemble:
            return {"head": scores}
        return {"head": (scores.softmax(1) + (adapters * cosines).softmax(1)).log()}
