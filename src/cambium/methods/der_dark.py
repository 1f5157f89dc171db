"""Dark experience replay: match the logits that the net gave when it stored each image.

Buzzega, Boschini, Porrello, Abati and Calderara, "Dark Experience for General Continual Learning:
a Strong, Simple Baseline", arXiv 2004.07211.
"""

from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch.nn import functional as F

from cambium.engine.accumulating import Named
from cambium.engine.loading import Batch
from cambium.engine.loss_output import LossOutput
from cambium.methods.registry import register
from cambium.methods.replaying import ReplayMethod
from cambium.parts.losses import Distance, dark_distance


@register("der-dark")
class DarkReplay(ReplayMethod):
    """Replays stored images against the logits that they once had. It needs no stages."""

    class Settings(ReplayMethod.Settings):
        # Under `seen`, an old image's logits say nothing against the classes that came later.
        softmax: Literal["seen", "all"] = "all"
        alpha: NonNegativeFloat = 0.3
        """The weight of the distance between the logits."""
        beta: NonNegativeFloat = 0.0
        """The weight of the cross-entropy on a second batch from the memory."""
        distance: Distance = "mse"
        """Squared or absolute differences, as a mean over images and logits."""

    settings: Settings

    def observe(self, batch: Batch) -> None:
        self.update(batch)

    def update(self, batch: Batch) -> Named:
        """Returns the terms of the loss."""
        rng, classes, new = self.rng(), self.output_count, len(batch)
        recalled = self.recall(rng) + (self.recall(rng) if self.settings.beta else [])
        joined = self.joined(batch, recalled, rng)
        if recalled:
            logits, widths = recalled[0]["logits"], recalled[0]["widths"]
            around = (new, len(joined) - new - len(widths))
            stored = F.pad(logits, (0, classes - logits.shape[1], *around))
            joined = joined.with_extras(stored=stored, widths=F.pad(widths, around))
        found = self.step(self.loss, joined)
        past = {
            "logits": found.pop("logits")[:new],
            "widths": torch.full_like(batch.labels, classes),
        }
        self.memory.offer(rng, **self.items(batch), **past)
        return found

    def loss(self, batch: Batch) -> LossOutput:
        settings, extras, logits = self.settings, batch.extras, self.logits(batch.pixels)
        parts = extras["parts"].T / len(batch)
        each = F.cross_entropy(logits, batch.labels, reduction="none")
        terms = {"ce": each @ parts[0]}
        if len(parts) > 1:
            dark = dark_distance(logits, extras["stored"], settings.distance, extras["widths"])
            terms["dark"] = dark @ (settings.alpha * parts[1])
        if len(parts) > 2:
            terms["replay"] = each @ (settings.beta * parts[2])
        return LossOutput(terms, outputs={"logits": logits})


@register("derpp")
class DarkReplayPlusPlus(DarkReplay):
    """DER++: dark replay, and the stored labels on a second batch."""

    class Settings(DarkReplay.Settings):
        alpha: NonNegativeFloat = 0.2
        beta: NonNegativeFloat = 0.5
