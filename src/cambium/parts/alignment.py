"""Classifier alignment: all classes' rows compete, on features drawn from their Gaussians."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.parts.gaussians import ClassGaussians, Spread
from cambium.settings import Settings

AGE_NOISE = 0.01


class Alignment(Settings):
    align_epochs: NonNegativeInt = 0
    """Epochs of classifier alignment after each stage but the first; 0 keeps no Gaussians."""
    align_lr: PositiveFloat = 0.01
    """Its learning rate, under SGD and a cosine."""
    align_weight_decay: NonNegativeFloat = 5e-4
    """Its weight decay."""
    align_samples: PositiveInt = 256
    """Features drawn for each class and epoch, and so the size of its batches."""
    keep_aligned: bool = True
    """Start the next stage from the aligned head. Otherwise that serves only for prediction."""
    age_shrink: float = Field(0.0, ge=0, lt=1)
    """Old classes' means are drawn shorter, by up to this share."""
    age_scale: NonNegativeFloat = 0.0
    """Instead, draws are divided and then the rows multiplied by 1 + this × the class's age."""
    logit_norm: PositiveFloat | None = None
    """τ: the logits are divided by it and by the mean length of each stage's logits."""
    spread: Spread = "covariance"
    """What is kept of a class beside its mean. `centroids` is clusters, each with its variances."""
    centroids: PositiveInt = 10
    """The number of those clusters."""
    jitter: NonNegativeFloat = 1e-4
    """ε, added to each variance."""
    drift_radius: PositiveFloat | None = None
    """σ: old means move as the stage's features within about this distance of them have."""


def align(
    engine: Engine, head: Any, classes: ClassGaussians, sizes: list[int], s: Alignment
) -> None:
    """Trains `head`. `sizes` are the numbers of new classes in each stage so far."""
    ages = len(sizes) - 1 - classes.tensors["stages"]
    means = classes.means * (1 - s.age_shrink * ages / len(sizes))[:, None]
    training = Training(
        epochs=s.align_epochs,
        batch_size=s.align_samples,
        lr=s.align_lr,
        weight_decay=s.align_weight_decay,
        schedule="cosine",
    )
    trainer, drawn = Trainer(engine, head, training, "alignment"), torch.empty(0)

    def fill(batch: Batch) -> Batch:
        """A batch comes as row numbers, since each epoch has draws of its own."""
        nonlocal drawn
        if not trainer.position:
            drawn, components = classes.draw(s.align_samples, s.jitter)
            drawn += means[components]
            if s.age_scale:
                rates = s.age_scale + min(AGE_NOISE, s.age_scale) * (2 * torch.rand(len(drawn)) - 1)
                drawn /= (1 + rates * ages[components])[:, None]
            drawn = drawn.to(engine.device)
        return replace(batch, pixels=drawn[batch.pixels])

    def loss(batch: Batch) -> dict[str, Tensor]:
        logits = head(batch.pixels)
        if s.logit_norm:
            lengths = [part.norm(dim=1) + 1e-7 for part in logits.split(sizes, 1) if part.numel()]
            logits = logits / (s.logit_norm * torch.stack(lengths).mean(0)[:, None])
        return {"ce": F.cross_entropy(logits, batch.labels)}

    rows = torch.arange(sum(sizes) * s.align_samples, device=engine.device)
    trainer.fit(loss, Batch(rows, rows // s.align_samples), fill)
