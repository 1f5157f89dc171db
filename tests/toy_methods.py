"""Two small methods that prove the engine: one grows with each stage, one is a replay stream."""

import torch
from torch import nn
from torch.nn import functional as F

from cambium import Method, StreamMethod
from cambium.engine.batches import Batch
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.heads.statistics import ClassStatistics
from cambium.nets.insertions import BlockInsertions, Insertions
from cambium.parts.heads import LinearHead, cosine
from cambium.parts.memory import Reservoir


class Adapted(nn.Module):
    """The frozen ViT with an adapter in its last block but one."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone
        width = backbone.width
        self.adapter = nn.Sequential(
            nn.Linear(width, 4), nn.ReLU(), nn.Dropout(0.1), nn.Linear(4, width, bias=False)
        )
        nn.init.zeros_(self.adapter[-1].weight)

    def forward(self, pixels):
        inserted = {self.backbone.depth - 2: BlockInsertions(adapter=self.adapter)}
        return self.backbone.net(pixels, Insertions(blocks=inserted))


class GrowingAdapters(Method):
    """Each stage trains an adapter of its own; its classes' means live in that adapter's space."""

    class Settings(Training, Method.Settings):
        epochs: int = 2
        batch_size: int = 12

    needs = frozenset({"vit", "boundaries", "new-classes"})

    def __init__(self, settings, engine):
        super().__init__(settings, engine)
        self.adapters, self.statistics = nn.ModuleList(), nn.ModuleList()

    def grow(self, layout):
        self.adapters.requires_grad_(False).append(Adapted(self.engine.backbone))
        self.statistics.append(ClassStatistics(self.engine.backbone.width))
        self.statistics[-1].grow(len(layout.new))

    def learn(self, stage):
        images, adapted = stage.images.of_classes(stage.new), self.adapters[-1]
        head = LinearHead(self.engine.backbone.width, stage.total).to(self.engine.device)
        net = nn.Sequential(adapted, head)
        Trainer(self.engine, net, self.settings).fit(
            lambda batch: {"ce": F.cross_entropy(net(batch.pixels), batch.labels)},
            images.augmented(),
        )
        self.statistics[-1].add(self.engine.features(images, adapted), images.labels - stage.known)

    def encoders(self):
        return {str(index): adapted for index, adapted in enumerate(self.adapters)}

    def forward(self, inputs):
        pairs = zip(inputs.values(), self.statistics, strict=True)
        return {"head": torch.cat([cosine(x, s.means.to(x)) for x, s in pairs], 1)}


class ReplayStream(StreamMethod):
    """A linear head on the frozen backbone, with a reservoir and an optimiser that never resets."""

    class Settings(StreamMethod.Settings):
        epochs: int = 6
        batch_size: int = 8
        optimizer: str = "adam"
        capacity: int = 40

    needs = frozenset({"stored-images"})

    def __init__(self, settings, engine):
        super().__init__(settings, engine)
        self.head = LinearHead(engine.backbone.width)
        self.memory = Reservoir(settings.capacity)
        self.trainer = Trainer(engine, self.head, settings)
        self.optimiser = self.trainer.optimiser

    def grow(self, layout):
        self.head.grow(layout.total)

    def observe(self, batch):
        rng = self.engine.rng("replay", self.memory.offered)
        self.memory.offer(rng, pixels=batch.decoded, labels=batch.labels)
        stored = self.memory.sample(16, rng)
        replayed = Batch(self.engine.view.normalise(stored["pixels"]), stored["labels"])
        self.trainer.apply(self.trainer.gradients(self.loss, batch + replayed))

    def loss(self, batch):
        features = self.engine.backbone.net(batch.pixels)
        return {"ce": F.cross_entropy(self.head(features), batch.labels)}

    def forward(self, inputs):
        return {"head": self.head(inputs["features"])}
