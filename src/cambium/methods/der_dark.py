"""Dark experience replay: match the logits that the net gave when it stored each image.

Buzzega, Boschini, Porrello, Abati and Calderara, "Dark Experience for General Continual Learning:
a Strong, Simple Baseline", arXiv 2004.07211.
"""

from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.loss_output import LossOutput, Named
from cambium.engine.optimising import Optimizer
from cambium.methods.base.registry import register
from cambium.methods.base.replay import ReplayMethod
from cambium.parts.losses import Distance, dark_distance


@register("der-dark")
class DarkExperienceReplay(ReplayMethod):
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

    from_scratch = ReplayMethod.from_scratch | {
        "optimizer": "sgd",
        "alpha": 0.3,
        "least_crop": None,
    }
    settings: Settings

    def learn(self, stage: Stage) -> None:
        renew_stored_logits(self, self.start_stage(stage))
        for batch in self.trainer.batches(stage.images):
            self.observe(batch)

    def observe(self, batch: Batch) -> None:
        dark_replay_step(self, self.settings, batch)


@register("derpp")
class DERPlusPlus(DarkExperienceReplay):
    """DER++: dark replay, and the stored labels on a second batch."""

    class Settings(DarkExperienceReplay.Settings):
        optimizer: Optimizer = "sgd"
        lr: PositiveFloat = 3e-4
        alpha: NonNegativeFloat = 0.1
        beta: NonNegativeFloat = 1.0

    from_scratch = DarkExperienceReplay.from_scratch | {"alpha": 0.2, "beta": 0.5}


def dark_replay_step(
    method: ReplayMethod, settings: DarkExperienceReplay.Settings, batch: Batch
) -> Named:
    """Learn one batch of the stream by algorithms 1 and 2, and return the terms of the loss."""
    renew_stored_logits(method, method.start_rows(batch))
    rng = method.rng()
    classes = method.output_count

    # Draw one batch from the memory for its logits, and in DER++ a second for its labels.
    recalled = method.recall(rng)
    if settings.beta:
        recalled += method.recall(rng)
    view = method.engine.view
    if settings.least_crop:  # a net could match the logits of two tiny crops only by ignoring both
        view = view.model_copy(update={"crop_area": (settings.least_crop, 1.0)})
    joined = method.join(batch, recalled, rng, view)
    if recalled:  # pad the stored logits to a row for each joined image
        past, widths = recalled[0]["logits"], recalled[0]["widths"]
        around = (len(batch), len(joined) - len(batch) - len(widths))
        stored = F.pad(past, (0, classes - past.shape[1], *around))
        joined = joined.with_extras(stored=stored, widths=F.pad(widths, around))

    def loss(batch: Batch) -> LossOutput:
        """Return CE(stream) + α ‖z - stored z‖² + β CE(memory), from one pass of the net."""
        extras = batch.extras
        logits = method.logits(batch.pixels)
        parts = extras["parts"].T / len(batch)  # `values @ parts[k]` is the mean over part k
        ce = F.cross_entropy(logits, batch.labels, reduction="none")
        terms = {"ce": ce @ parts[0]}
        if len(parts) > 1:
            dark = dark_distance(logits, extras["stored"], settings.distance, extras["widths"])
            terms["dark"] = dark @ (settings.alpha * parts[1])
        if len(parts) > 2:
            terms["replay"] = ce @ (settings.beta * parts[2])
        return LossOutput(terms, outputs={"logits": logits})

    gradients = method.step(loss, joined)

    # Store the new images with the logits that they had before this update.
    logits = gradients.outputs["logits"][: len(batch)]
    method.remember(batch, rng, logits=logits, widths=torch.full_like(batch.labels, classes))
    return gradients.terms


def renew_stored_logits(method: ReplayMethod, classes: list[int]) -> None:
    """Renew these classes' stored logits, which came from rows that have just been replaced."""
    if not classes or not len(method.memory):
        return
    stored = method.memory.tensors
    logits = F.pad(stored["logits"], (0, method.output_count - stored["logits"].shape[1]))
    logits[: len(method.memory), classes] = method.memory_logits()[:, classes].to(logits)
    stored["logits"] = logits
    stored["widths"].clamp_(min=max(classes) + 1)
