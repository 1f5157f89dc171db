"""EASE: a new adapter for each stage, and old classes' prototypes in its space by analogy.

Zhou, Sun, Ye and Zhan, "Expandable Subspace Ensemble for Pre-Trained Model-Based Class-Incremental
Learning", arXiv 2403.12030.
"""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Layout, Stage
from cambium.encoders.image import PRETRAINED, EncoderSpec, as_function
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Schedule, StagedTraining
from cambium.engine.trainer import Trainer
from cambium.heads.nearest_mean import NearestMeanHead
from cambium.heads.statistics import ClassStatistics
from cambium.methods.base.method import Inputs, Method, Need, Scores
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning
from cambium.parts.adapters import Adapters, AdapterSettings
from cambium.parts.heads import CosineHead, cosine
from cambium.parts.losses import local_cross_entropy


@register("ease")
class EASE(Method):
    """Trains a new adapter in each stage, and compares prototypes under all of them."""

    class Settings(AdapterSettings, Tuning, StagedTraining, NearestMeanHead.Settings):
        epochs: NonNegativeInt = 20
        lr: PositiveFloat = 0.025
        batch_size: PositiveInt = 48
        weight_decay: NonNegativeFloat = 5e-4
        schedule: Schedule = "cosine"
        others_weight: NonNegativeFloat | None = 0.1
        """α, shared by the adapters that are not a class's own; null for one cosine over all."""
        pretrained_weight: NonNegativeFloat | None = None
        """β, the weight of the bare backbone as one more space."""
        cross_prototypes: bool = True
        """Give a class prototypes under the other stages' adapters too."""
        renew: bool = True
        """Estimate all missing prototypes anew in each stage, not only the new adapter's."""
        most_adapters: PositiveInt | None = None
        """Stages beyond this many train none."""

    needs = frozenset[Need]({"vit", "boundaries"})
    from_scratch = AS_PUBLISHED
    settings: Settings
    prototypes: Tensor
    """(spaces, classes, D). The spaces are the adapters, and then perhaps the bare backbone."""
    homes: Tensor
    """Each class's own adapter."""

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.adapters = nn.ModuleList()
        self.means: Any = nn.ModuleDict()
        """The class statistics in each space."""
        self.register_buffer("prototypes", torch.zeros(0, 0, engine.backbone.width))
        self.register_buffer("homes", torch.zeros(0, dtype=torch.int64), persistent=False)

    def grow(self, layout: Layout) -> None:
        self.adapters.requires_grad_(False)
        if len(self.adapters) != self.settings.most_adapters:
            self.adapters.append(Adapters.from_settings(self.engine.backbone, self.settings))
        for name in self.encoders():
            if name not in self.means:
                self.means[name] = ClassStatistics(self.engine.backbone.width)
            self.means[name].grow(layout.total)
        added = (0, 0, 0, len(layout.new), 0, len(self.means) - len(self.prototypes))
        self.prototypes = F.pad(self.prototypes, added)
        self.homes = F.pad(self.homes, (0, len(layout.new)), value=len(self.adapters) - 1)

    def learn(self, stage: Stage) -> None:
        if stage.index < len(self.adapters):
            self._train_adapter(stage)
        self._add_to_means(stage)
        self._complete_prototypes()

    def _train_adapter(self, stage: Stage) -> None:
        """Train the newest adapter, under a cosine head that is dropped afterwards."""
        head = CosineHead(self.engine.backbone.width, stage.total).to(self.engine.device)
        # A new adapter changes nothing yet, so its features are the backbone's.
        self.settings.start_rows(head, stage.images, 0, self.engine.features)
        present = stage.present
        net = nn.Sequential(self.adapters[-1], head)

        def loss(batch: Batch) -> dict[str, Tensor]:
            return {"ce": local_cross_entropy(net(batch.pixels), batch.labels, present)}

        Trainer(self.engine, net, self.settings.at(stage.index)).fit(loss, stage.images.augmented())

    def _add_to_means(self, stage: Stage) -> None:
        """Add the stage's features to the class means in every space, decoding each image once."""
        engine = self.engine
        nets = {name: as_function(each, engine.backbone) for name, each in self.encoders().items()}
        features = engine.score(lambda x, _: {n: net(x) for n, net in nets.items()}, stage.images)
        for name, values in features.items():
            self.means[name].add(values, stage.images.labels)

    def _complete_prototypes(self) -> None:
        """Mix each missing prototype from those of the classes that resemble it in its home."""
        spaces = [self.means[name] for name in self.encoders()]
        means = torch.stack([space.means for space in spaces]).to(self.prototypes)
        measured = torch.stack([space.counts > 0 for space in spaces]).to(self.engine.device)
        newest = len(self.adapters) - 1
        self.prototypes[measured] = means[measured]
        for space in range(0 if self.settings.renew else newest, newest + 1):
            for home in range(space):
                missing = (self.homes == home) & ~measured[space]
                shares = cosine(means[home, missing], means[home, measured[space]]).softmax(1)
                self.prototypes[space, missing] = shares @ means[space, measured[space]]
        if not self.settings.cross_prototypes:
            self.prototypes[: newest + 1] *= F.one_hot(self.homes, newest + 1).T[:, :, None]

    def encoders(self) -> Mapping[str, EncoderSpec]:
        named = {f"adapter {index}": each for index, each in enumerate(self.adapters)}
        return named if self.settings.pretrained_weight is None else named | {"bare": PRETRAINED}

    def forward(self, inputs: Inputs) -> Scores:
        settings = self.settings
        features = list(inputs.values())
        if settings.others_weight is None:
            rows = self.prototypes.transpose(0, 1).flatten(1)
            return {"head": settings.scale * cosine(torch.cat(features, 1), rows)}
        cosines = torch.stack(list(map(cosine, features, self.prototypes)), 2)
        is_home = F.one_hot(self.homes, len(features)).bool()
        weights = torch.where(is_home, 1, settings.others_weight / max(1, len(self.adapters) - 1))
        weights[:, len(self.adapters) :] = settings.pretrained_weight or 0
        return {"head": settings.scale * (cosines * weights).sum(2)}
