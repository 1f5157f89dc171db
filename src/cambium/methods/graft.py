"""New classes grafted onto a trained classifier whose data is gone.

The trained head still decides among its own classes. Whether a photo is one of them or a new one
rests on two signs: its cosine to the nearest new class's mean, and to the nearest row of that
head. Each is taken relative to what the new classes' own photos have, so neither needs old data,
and the scale of the logits does not matter.
"""

from typing import Any, Self

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from cambium.data.stage import Layout
from cambium.engine.core import Engine
from cambium.engine.state import VariableState
from cambium.methods.base import Inputs, Scores
from cambium.methods.registry import register
from cambium.methods.simplecil import SimpleCIL
from cambium.methods.statistical import StatisticalMethod
from cambium.parts.heads import cosine
from cambium.parts.statistics import shrunk, whitening

PRIOR_CLASSES = 2  # the weight of a constant vector in the centre, for the classes without photos
LONE_COSINE = 0.6  # of a photo to its class, while no class has two photos to measure it
LONE_RATIO = 0.65  # of the cosine to another class to that, while only one class has photos
SHRINKAGE = 0.7  # the new classes' covariance says little about the old
ENOUGH_PHOTOS = 10  # in every old class, for their means to take the place of the two signs
DRAWS = 32


@register("graft")
class Graft(StatisticalMethod):
    """Class means beside the head of a trained classifier; see `cambium learn --from`."""

    class Settings(SimpleCIL.Settings):
        own_weight: NonNegativeFloat = 0.46
        """A new class must beat this share of photos' usual cosine to their own class, ..."""
        other_weight: NonNegativeFloat = 0.38
        """... plus this share of their cosine to another class, ..."""
        row_weight: NonNegativeFloat = 1.05
        """... plus this share of how much nearer than usual the photo lies to an old row."""

    kept_as = torch.float16
    settings: Settings

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.trained = VariableState(
            weight=torch.zeros(0, engine.backbone.width),
            bias=torch.zeros(0),
            known=torch.zeros(0, dtype=torch.bool),
        )

    def take(self, weight: Tensor, bias: Tensor) -> None:
        """The trained head, with a row for each class so far."""
        known = torch.ones(len(bias), dtype=torch.bool)
        self.trained.tensors = {"weight": weight.float(), "bias": bias.float(), "known": known}
        self.statistics.restored()

    def grow(self, layout: Layout) -> None:
        super().grow(layout)
        for name, old in self.trained.tensors.items():
            added = old.new_zeros(layout.total - len(old), *old.shape[1:])
            self.trained.tensors[name] = torch.cat([old, added])

    def inherited(self) -> Tensor:
        return self.trained.tensors["known"]

    def select(self, classes: Tensor) -> None:
        super().select(classes)
        self.trained.tensors = {name: t[classes] for name, t in self.trained.tensors.items()}

    def absorb(self, other: Self, classes: Tensor) -> None:
        super().absorb(other, classes)
        for name, rows in other.trained.tensors.items():
            self.trained.tensors[name][classes[other.inherited()]] = rows[other.inherited()]

    def derive(self) -> dict[str, Tensor]:
        old, counts = self.inherited(), self.statistics.counts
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
        own = _own_cosine(head["means"][new], counts[new], variance)
        apart = (means[seen] - means[seen].mean()).float() @ matrix
        other = _other_cosine(apart, variance) if len(apart) > 1 else LONE_RATIO * own
        usual = _usual_cosine(centred[new], self.statistics.covariance, rows)
        s = self.settings
        bar = s.own_weight * own + s.other_weight * other - s.row_weight * usual
        return head | {
            "rows": rows,
            "bar": torch.tensor(-torch.inf if counts[old].min() >= ENOUGH_PHOTOS else bar),
            "new": _only(new),
            "old_with_photos": _only(old & seen),
        }

    def forward(self, inputs: Inputs) -> Scores:
        x, head, settings = inputs["features"], self.derived, self.settings
        if "centre" not in head:
            return {"head": F.linear(x, head["weight"], head["bias"])}
        centred = x - head["centre"]
        cosines = cosine(centred @ head["whitening"], head["means"])
        if "weight" not in head:
            return {"head": settings.scale * cosines}
        nearest_row = cosine(centred, head["rows"]).amax(1, keepdim=True)
        # An old class that has been given photos can also defend itself by its mean.
        bar = torch.maximum(
            head["bar"] + settings.row_weight * nearest_row,
            (cosines + head["old_with_photos"]).amax(1, keepdim=True),
        )
        logits = F.linear(x, head["weight"], head["bias"])
        grafted = logits.amax(1, keepdim=True) + settings.scale * (cosines - bar)
        return {"head": torch.maximum(logits, grafted + head["new"])}


def _only(classes: Tensor) -> Tensor:
    """Added to scores, it leaves these classes and rules out the others."""
    return torch.where(classes, 0, -torch.inf)


def _own_cosine(means: Tensor, counts: Tensor, variance: float) -> float:
    """Of a new photo to its class's mean: s / √((s + v) ‖μ‖²), where s = ‖μ‖² - v / n."""
    if not variance:
        return LONE_COSINE
    squared = means.square().sum(1)
    signal = (squared - variance / counts).clamp(min=0)
    return float((signal / ((signal + variance) * squared).sqrt().clamp(min=1e-12)).mean())


def _other_cosine(means: Tensor, variance: float) -> float:
    """Between photos of two classes: what all images have in common in this net."""
    squared = means.square().sum(1)
    products = (means.sum(0).square().sum() - squared.sum()) / (len(means) * (len(means) - 1))
    return float(products / (squared.mean() + variance).clamp(min=1e-12))


def _usual_cosine(means: Tensor, covariance: Tensor, rows: Tensor) -> float:
    """Of the new classes' photos to the nearest of `rows`, if the classes are Gaussian."""
    draws = torch.randn(DRAWS, len(covariance), generator=torch.Generator().manual_seed(0))
    factor = torch.linalg.cholesky(shrunk(covariance, 1e-3)).float() * bool(covariance.any())
    offsets, centres = torch.cat([draws, -draws]) @ factor.T @ rows.T, means @ rows.T
    lengths = (means.square().sum(1) + covariance.trace()).sqrt().clamp(min=1e-12)
    return float(sum(((centres + row).amax(1) / lengths).mean() for row in offsets) / len(offsets))
