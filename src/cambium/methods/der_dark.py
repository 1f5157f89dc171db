"""Dark experience replay: match the logits that the net gave when it stored each image.

Buzzega, Boschini, Porrello, Abati and Calderara, "Dark Experience for General Continual Learning:
a Strong, Simple Baseline", arXiv 2004.07211.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from cambium.data.augmenting import augment
from cambium.engine.batches import Batch
from cambium.engine.loss_output import LossOutput, Named
from cambium.engine.optimising import Optimizer
from cambium.methods.base.registry import register
from cambium.methods.base.replay import ReplayMethod
from cambium.parts.losses import Distance, dark_distance


@register("der-dark")
class DarkReplay(ReplayMethod):
    """Replays stored images against the logits that they once had. It needs no stages."""

    class Settings(ReplayMethod.Settings):
        # Only the dark term keeps the old classes, so it needs a large weight. Its gradients would
        # then wreck a pre-trained net under SGD, whereas Adam's steps do not grow with them.
        optimizer: Optimizer = "adam"
        lr: PositiveFloat = 3e-5
        # Under `seen`, an old image's logits say nothing against the classes that came later.
        softmax: Literal["seen", "all"] = "all"
        alpha: NonNegativeFloat = 5.0
        """The weight of the distance between the logits."""
        beta: NonNegativeFloat = 0.0
        """The weight of the cross-entropy on a second batch from the memory."""
        distance: Distance = "mse"
        """Squared or absolute differences, as a mean over images and logits."""
        least_crop: float | None = Field(0.7, gt=0, le=1)
        """The smallest share of an image that a random crop covers, if not the view's."""

    from_scratch: ClassVar[Mapping[str, Any]] = {
        **ReplayMethod.from_scratch,
        "optimizer": "sgd",
        "alpha": 0.3,
        "least_crop": None,
    }
    settings: Settings

    def observe(self, batch: Batch) -> None:
        self.update(batch)

    def rows_started(self, classes: list[int]) -> None:
        """Renew these classes' stored logits, which came from rows that have just been replaced."""
        super().rows_started(classes)
        if not len(self.memory):
            return
        stored = self.memory.tensors
        missing = self.output_count - stored["logits"].shape[1]
        logits = F.pad(stored["logits"], (0, missing))
        logits[: len(self.memory), classes] = self.stored_logits()[:, classes].to(logits)
        stored["logits"] = logits
        stored["widths"].clamp_(min=max(classes) + 1)

    def augmented(self, decoded: Tensor, rng: np.random.Generator) -> Tensor:
        """Crop mildly: a net could match the logits of two tiny crops only by ignoring both."""
        view = self.engine.view
        if self.settings.least_crop:
            view = view.model_copy(update={"crop_area": (self.settings.least_crop, 1.0)})
        return view.normalise(augment(decoded, view, rng))

    def update(self, batch: Batch) -> Named:
        """Returns the terms of the loss."""
        self.start_rows_from(batch)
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
        optimizer: Optimizer = "sgd"
        lr: PositiveFloat = 3e-4
        alpha: NonNegativeFloat = 0.1
        beta: NonNegativeFloat = 1.0

    from_scratch: ClassVar[Mapping[str, Any]] = {
        **DarkReplay.from_scratch,
        "alpha": 0.2,
        "beta": 0.5,
    }
