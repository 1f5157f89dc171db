"""Classifier alignment: classes as Gaussians, and training a head on features drawn from them."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Training
from cambium.engine.state import VariableState
from cambium.engine.trainer import Trainer
from cambium.nets import onednn
from cambium.parts.exemplars import rows_by_class
from cambium.settings import Settings

Spread = Literal["covariance", "variance", "centroids"]

AGE_NOISE = 0.01


class ClassGaussians(VariableState):
    """Classes as Gaussians in feature space, to draw features from once their images are gone.

    It has one component for each class and stage that the class came in, or with `centroids`
    several. A component keeps a root R of its covariance RᵀR, or only its deviations. R has no
    more rows than the class had images, and never needs factorising.

    Args:
        width: The length of a feature.
        spread: What is kept beside a mean: the `covariance`, only the `variance`, or
            `centroids`, which are clusters with their variances.
        centroids: The number of those clusters.

    Example:
        ```python
        self.gaussians = ClassGaussians(engine.backbone.width)
        self.gaussians.add(features, stage.images.labels, stage.index)
        deviations, components = self.gaussians.draw(256, jitter=1e-4)
        drawn = self.gaussians.means[components] + deviations
        ```
    """

    def __init__(self, width: int, spread: Spread = "covariance", centroids: int = 1) -> None:
        whole = {name: torch.zeros(0, dtype=torch.int64) for name in ("labels", "counts", "stages")}
        super().__init__(means=torch.zeros(0, width), **whole)
        self.spread = spread
        self.centroids = centroids

    @property
    def means(self) -> Tensor:
        """The components' means."""
        return self.tensors["means"]

    def add(self, features: Tensor, labels: np.ndarray, stage: int) -> None:
        """Add components for the classes of these features, which are on the CPU."""
        groups = [
            (label, x)
            for label, rows in enumerate(rows_by_class(labels))
            if len(rows)
            for x in self._clusters(features[rows])
        ]
        for index, (_, x) in enumerate(groups, len(self.means)):
            centred = (x - x.mean(0)) / max(1, len(x) - 1) ** 0.5
            full = self.spread == "covariance"
            root = torch.linalg.qr(centred, "r").R.contiguous() if full else centred.norm(dim=0)
            self.tensors[f"root{index}"] = root
        new = {
            "means": torch.stack([x.mean(0) for _, x in groups]),
            "labels": torch.tensor([label for label, _ in groups]),
            "counts": torch.tensor([len(x) for _, x in groups]),
            "stages": torch.full((len(groups),), stage),
        }
        self.tensors |= {name: torch.cat([self.tensors[name], more]) for name, more in new.items()}

    def moments(self, label: int) -> tuple[Tensor, Tensor]:
        """Return a class's mean and unbiased covariance, over all its stages."""
        components = (self.tensors["labels"] == label).nonzero()[:, 0]
        counts = self.tensors["counts"][components, None]
        means = self.means[components]
        mean = (counts * means).sum(0) / counts.sum()
        roots = [self.tensors[f"root{index}"] for index in components.tolist()]
        within = [(count - 1).sqrt() * root for count, root in zip(counts, roots, strict=True)]
        root = torch.cat([*within, counts.sqrt() * (means - mean)])
        return mean, root.T @ root / max(1, int(counts.sum()) - 1)

    def draw(self, per_class: int, jitter: float) -> tuple[Tensor, Tensor]:
        """Draw so many deviations for every class in turn, with `jitter` added to each variance.

        Returns:
            The deviations, and for each the component from whose mean it deviates.
        """
        labels = self.tensors["labels"]
        belongs = labels == torch.arange(int(labels.max()) + 1)[:, None]
        shares = self.tensors["counts"].float() * belongs
        components = torch.multinomial(shares, per_class, replacement=True).flatten()
        deviations = jitter**0.5 * torch.randn(len(components), self.means.shape[1])
        for index, rows in enumerate(rows_by_class(components.numpy())):
            root = self.tensors[f"root{index}"]
            noise = torch.randn(len(rows), len(root))
            deviations[rows] += onednn.product(noise, root) if root.ndim == 2 else noise * root
        return deviations, components

    def compensate_drift(self, before: Tensor, after: Tensor, radius: float) -> None:
        """Move each mean as the features near it have moved (Yu et al., 2020).

        Row i of `before` and `after` is the same image, under the net as it was and as it is.
        """
        weights = (-torch.cdist(self.means, before).square() / (2 * radius**2)).exp() + 1e-5
        self.tensors["means"] = self.means + weights @ (after - before) / weights.sum(1)[:, None]

    def _clusters(self, x: Tensor) -> list[Tensor]:
        if self.spread != "centroids":
            return [x]
        from sklearn.cluster import KMeans

        count = min(self.centroids, len(x.unique(dim=0)))
        clusters = KMeans(count, random_state=int(torch.randint(2**31, ()))).fit_predict(x.numpy())
        return [x[rows] for rows in rows_by_class(clusters) if len(rows)]


class Alignment(Settings):
    """The settings of classifier alignment."""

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


def align_classifier(
    engine: Engine, head: nn.Module, classes: ClassGaussians, sizes: list[int], settings: Alignment
) -> None:
    """Train `head` on features drawn for all classes. `sizes` counts each stage's new classes."""
    samples = settings.align_samples
    ages = len(sizes) - 1 - classes.tensors["stages"]
    means = classes.means * (1 - settings.age_shrink * ages / len(sizes))[:, None]
    training = Training(
        epochs=settings.align_epochs,
        batch_size=samples,
        lr=settings.align_lr,
        weight_decay=settings.align_weight_decay,
        schedule="cosine",
    )
    trainer = Trainer(engine, head, training, "alignment")
    drawn = torch.empty(0)

    def fill(batch: Batch) -> Batch:
        """Replace a batch's row numbers by features, which each epoch draws anew."""
        nonlocal drawn
        if not trainer.position:
            drawn, components = classes.draw(samples, settings.jitter)
            drawn += means[components]
            if rate := settings.age_scale:
                rates = rate + min(AGE_NOISE, rate) * (2 * torch.rand(len(drawn)) - 1)
                drawn /= (1 + rates * ages[components])[:, None]
            drawn = drawn.to(engine.device)
        return replace(batch, pixels=drawn[batch.pixels])

    def loss(batch: Batch) -> dict[str, Tensor]:
        logits = head(batch.pixels)
        if settings.logit_norm:
            lengths = [part.norm(dim=1) + 1e-7 for part in logits.split(sizes, 1) if part.numel()]
            logits = logits / (settings.logit_norm * torch.stack(lengths).mean(0)[:, None])
        return {"ce": F.cross_entropy(logits, batch.labels)}

    rows = torch.arange(sum(sizes) * samples, device=engine.device)
    trainer.fit(loss, Batch(rows, rows // samples), fill)
