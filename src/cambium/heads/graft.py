"""New classes grafted onto a trained classifier whose data is gone.

The trained head still decides among its own classes. Whether a photo is one of them or a new one
rests on two signs: its cosine to the nearest new class's mean, and to the nearest row of that
head. Each is taken relative to what the new classes' own photos have, so neither needs old data,
and the scale of the logits does not matter.
"""

from typing import Self

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from cambium.engine.state import VariableState
from cambium.heads.nearest_mean import NearestMeanHead
from cambium.heads.statistics import StatisticsHead, shrunk, whitening
from cambium.parts.heads import cosine

PRIOR_CLASSES = 2  # the weight of a constant vector in the centre, for the classes without photos
LONE_COSINE = 0.6  # of a photo to its class, while no class has two photos to measure it
LONE_RATIO = 0.65  # of the cosine to another class to that, while only one class has photos
SHRINKAGE = 0.7  # the new classes' covariance says little about the old
ENOUGH_PHOTOS = 10  # in every old class, for their means to take the place of the two signs
DRAWS = 32


class GraftHead(StatisticsHead):
    """Class means beside the linear head of a trained classifier."""

    class Settings(NearestMeanHead.Settings):
        own_weight: NonNegativeFloat = 0.46
        """A new class must beat this share of photos' usual cosine to their own class, ..."""
        other_weight: NonNegativeFloat = 0.38
        """... plus this share of their cosine to another class, ..."""
        row_weight: NonNegativeFloat = 1.05
        """... plus this share of how much nearer than usual the photo lies to an old row."""

    feature_dtype = torch.float16
    settings: Settings

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__(width, settings)
        self.trained = VariableState(
            weight=torch.zeros(0, width),
            bias=torch.zeros(0),
            known=torch.zeros(0, dtype=torch.bool),
        )

    def import_linear(self, weight: Tensor, bias: Tensor) -> None:
        """Take over a trained linear head, which has a row for each class so far."""
        known = torch.ones(len(bias), dtype=torch.bool)
        self.trained.tensors = {"weight": weight.float(), "bias": bias.float(), "known": known}
        self.statistics.restored()

    def grow(self, classes: int) -> None:
        super().grow(classes)
        for name, old in self.trained.tensors.items():
            added = old.new_zeros(classes - len(old), *old.shape[1:])
            self.trained.tensors[name] = torch.cat([old, added])

    def imported_classes(self) -> list[int]:
        return self.trained.tensors["known"].nonzero()[:, 0].tolist()

    def keep_classes(self, labels: Tensor) -> None:
        super().keep_classes(labels)
        self.trained.tensors = {name: t[labels] for name, t in self.trained.tensors.items()}

    def merge(self, other: Self, labels: Tensor) -> None:
        super().merge(other, labels)
        imported = other.trained.tensors["known"]
        for name, rows in other.trained.tensors.items():
            self.trained.tensors[name][labels[imported]] = rows[imported]

    def derive(self) -> dict[str, Tensor]:
        old, counts = self.trained.tensors["known"], self.statistics.counts
        weight, bias = self.trained.tensors["weight"], self.trained.tensors["bias"]
        head = {"weight": weight, "bias": bias + _only(old)} if old.any() else {}
        seen, new = counts > 0, ~old
        if not new.any():
            return head
        means = self.statistics.means
        centre = (means.sum(0) + PRIOR_CLASSES * means[seen].mean()) / (seen.sum() + PRIOR_CLASSES)
        matrix, variance = whitening(self.statistics, SHRINKAGE)
        centred = (means - centre).float()
        head |= {"centre": centre, "whitening": matrix, "means": centred @ matrix}
        if not old.any():
            return head
        rows = F.normalize(weight[old] - weight[old].mean(0))  # softmax ignores what all share
        same = _own_cosine(head["means"][new], counts[new], variance)
        apart = (means[seen] - means[seen].mean()).float() @ matrix
        other = _other_cosine(apart, variance) if len(apart) > 1 else LONE_RATIO * same
        usual = _usual_cosine(centred[new], self.statistics.covariance, rows)
        settings = self.settings
        bar = settings.own_weight * same + settings.other_weight * other
        bar -= settings.row_weight * usual
        return head | {
            "rows": rows,
            "bar": torch.tensor(-torch.inf if counts[old].min() >= ENOUGH_PHOTOS else bar),
            "new": _only(new),
            "old_with_photos": _only(old & seen),
        }

    def forward(self, features: Tensor) -> Tensor:
        head, settings = self.derived, self.settings
        if "centre" not in head:
            return F.linear(features, head["weight"], head["bias"])
        centred = features - head["centre"]
        cosines = cosine(centred @ head["whitening"], head["means"])
        if "weight" not in head:
            return settings.scale * cosines
        nearest_row = cosine(centred, head["rows"]).amax(1, keepdim=True)
        # An old class that has been given photos can also defend itself by its mean.
        bar = torch.maximum(
            head["bar"] + settings.row_weight * nearest_row,
            (cosines + head["old_with_photos"]).amax(1, keepdim=True),
        )
        logits = F.linear(features, head["weight"], head["bias"])
        grafted = logits.amax(1, keepdim=True) + settings.scale * (cosines - bar)
        return torch.maximum(logits, grafted + head["new"])


def _only(classes: Tensor) -> Tensor:
    """Return what to add to scores to rule out all but these classes."""
    return torch.where(classes, 0, -torch.inf)


def _own_cosine(means: Tensor, counts: Tensor, variance: float) -> float:
    """Return a new photo's usual cosine to its class's mean.

    That is s / √((s + v) ‖μ‖²), where s = ‖μ‖² - v / n.
    """
    if not variance:
        return LONE_COSINE
    squared = means.square().sum(1)
    signal = (squared - variance / counts).clamp(min=0)
    return float((signal / ((signal + variance) * squared).sqrt().clamp(min=1e-12)).mean())


def _other_cosine(means: Tensor, variance: float) -> float:
    """Return the usual cosine between photos of two classes: what all images have in common."""
    squared = means.square().sum(1)
    products = (means.sum(0).square().sum() - squared.sum()) / (len(means) * (len(means) - 1))
    return float(products / (squared.mean() + variance).clamp(min=1e-12))


def _usual_cosine(means: Tensor, covariance: Tensor, rows: Tensor) -> float:
    """Return the new classes' mean cosine to the nearest of `rows`, if they are Gaussian."""
    draws = torch.randn(DRAWS, len(covariance), generator=torch.Generator().manual_seed(0))
    factor = torch.linalg.cholesky(shrunk(covariance, 1e-3)).float() * bool(covariance.any())
    offsets, centres = torch.cat([draws, -draws]) @ factor.T @ rows.T, means @ rows.T
    lengths = (means.square().sum(1) + covariance.trace()).sqrt().clamp(min=1e-12)
    return float(sum(((centres + row).amax(1) / lengths).mean() for row in offsets) / len(offsets))
