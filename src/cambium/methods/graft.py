"""New classes grafted onto a trained classifier whose data is gone.

The trained head still decides among its own classes. Whether a photo is one of them or a new one
is decided between two cosines: to the nearest new class's mean, and to the nearest row of that
head. Logits and distances have no common scale, but those two cosines nearly do.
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

PRIOR_CLASSES = 2  # the weight of a constant vector in the centre, for the classes without photos
LONE_COSINE = 0.6  # of a photo to its class, while no class has two photos to measure it


@register("graft")
class Graft(StatisticalMethod):
    """Class means beside the head of a trained classifier; see `cambium learn --from`."""

    class Settings(SimpleCIL.Settings):
        old_weight: NonNegativeFloat = 0.8
        """A new class must beat the cosine to the nearest old row, times this, ..."""
        margin: NonNegativeFloat = 0.3
        """... by this share of the cosine that new photos have to their own class."""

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
        old, new = self.inherited(), self.statistics.counts > 0
        weight, bias = self.trained.tensors["weight"], self.trained.tensors["bias"]
        head = {"weight": weight, "bias": bias.masked_fill(~old, -torch.inf)} if old.any() else {}
        if not new.any():
            return head
        means = self.statistics.means
        centre = (means.sum(0) + PRIOR_CLASSES * means[new].mean()) / (new.sum() + PRIOR_CLASSES)
        return head | {
            "centre": centre,
            "means": means - centre,
            "absent": torch.where(new, 0, -torch.inf),
            "rows": weight[old] - weight[old].mean(0),  # softmax ignores what all rows share
            "own": self._own_cosine(means[new] - centre, self.statistics.counts[new]),
        }

    def forward(self, inputs: Inputs) -> Scores:
        x, head, settings = inputs["features"], self.derived, self.settings
        logits = F.linear(x, head["weight"], head["bias"]) if "weight" in head else None
        if "centre" not in head:
            assert logits is not None
            return {"head": logits}
        new = cosine(x - head["centre"], head["means"]) + head["absent"]
        if logits is None:
            return {"head": settings.scale * new}
        old = cosine(x - head["centre"], head["rows"]).amax(1, keepdim=True)
        lead = new - settings.old_weight * old - settings.margin * head["own"]
        return {"head": torch.maximum(logits, logits.amax(1, keepdim=True) + settings.scale * lead)}

    def _own_cosine(self, means: Tensor, counts: Tensor) -> Tensor:
        """Of a further photo to its class's mean, with a signal s and a variance v:

        s / √((s + v)(s + v / n)), where s = ‖μ‖² - v / n.
        """
        variance, squared = self.statistics.covariance.trace(), means.square().sum(1)
        if not variance:
            return torch.tensor(LONE_COSINE)
        signal = (squared - variance / counts).clamp(min=0)
        return (signal / ((signal + variance) * squared).sqrt().clamp(min=1e-12)).mean()
