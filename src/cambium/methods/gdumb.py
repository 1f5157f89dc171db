"""GDumb: keep a balanced sample of the stream, and train on that alone, from the start.

Prabhu, Torr and Dokania, "GDumb: A Simple Approach that Questions Our Progress in Continual
Learning", ECCV 2020.
"""

from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Schedule
from cambium.methods.base.finetune import NetMethod
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED
from cambium.parts.memory import ImageMemory, greedily_balanced


@register("gdumb")
class GDumb(NetMethod):
    """Trains afresh at every stage on a balanced memory, and never on the stream."""

    class Settings(NetMethod.Settings):
        epochs: NonNegativeInt = 15
        batch_size: PositiveInt = 16
        weight_decay: NonNegativeFloat = 1e-6
        clip_norm: PositiveFloat | None = 10.0
        schedule: Schedule = "restarts"
        softmax: Literal["seen", "all"] = "seen"
        memory_size: PositiveInt = 2000
        """Images in all."""
        cutmix: float = Field(0.0, ge=0, le=1)
        """The share of batches in which each image gets a patch of another (Yun et al., 2019)."""

    needs = NetMethod.needs | {"stored-images"}
    from_scratch = AS_PUBLISHED | {"lr": 0.05, "min_lr": 5e-4, "epochs": 127}
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.memory = ImageMemory()

    def learn(self, stage: Stage) -> None:
        rng = self.engine.rng("sampler")
        view = stage.images.view
        stream = self.memory.images(view) + stage.images.subset(rng.permutation(len(stage.images)))
        kept = greedily_balanced(stream.labels, self.settings.memory_size, rng)
        self.memory.replace(stream.subset(kept))
        images = self.memory.images(view)
        self.restart()
        self.start_rows(images, known=0)

        def loss(batch: Batch) -> dict[str, Tensor]:
            targets = batch.extras.get("targets", batch.labels)
            return {"ce": F.cross_entropy(self.logits(batch.pixels), targets)}

        mix = self._cut_and_mix if self.settings.cutmix else None
        self.trainer(stage).fit(loss, images.augmented(), mix)

    def _cut_and_mix(self, batch: Batch) -> Batch:
        if torch.rand(()) >= self.settings.cutmix:
            return batch
        from torchvision.transforms.v2 import CutMix

        pixels, targets = CutMix(num_classes=self.output_count)(batch.pixels, batch.labels)
        return Batch(pixels, batch.labels, extras={"targets": targets})
