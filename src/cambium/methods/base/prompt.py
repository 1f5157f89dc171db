"""What L2P and DualPrompt share: a query picks prompts from a pool for the frozen ViT."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.encoders.image import PRETRAINED, EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.methods.base.method import Inputs, Method, Need, Scores
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning, require_learnable
from cambium.parts.heads import LinearHead, normal_weights
from cambium.parts.losses import local_cross_entropy
from cambium.parts.prompts import PromptPool, Start, vote


class PoolMethod(Method):
    class Settings(Tuning, Training, Method.Settings):
        epochs: NonNegativeInt = 5
        optimizer: Literal["sgd", "adam", "adamw"] = "adam"
        lr: PositiveFloat = 0.01
        pool_size: PositiveInt = 10
        """Prompts in the pool."""
        length: PositiveInt = 5
        """Tokens in a prompt."""
        top_k: PositiveInt = 5
        """Prompts that an image chooses."""
        pull: NonNegativeFloat = 0.1
        """The weight of the term that draws the chosen keys to the query."""
        start: Start = "uniform"
        """Prompts and keys start uniform in ±1, or at zero."""
        stage_slots: bool = False
        """Train each stage on prompts of its own, as long as the pool lasts."""
        inherit_prompts: bool = False
        """Start a stage's prompts from the previous stage's."""
        inherit_keys: bool = False
        """The same for keys."""
        batch_vote: bool = False
        """A training batch votes on one choice; the test figure with votes is an extra."""

        @model_validator(mode="after")
        def _pool_suffices(self) -> Self:
            if self.top_k > self.pool_size:
                raise ValueError(f"top_k ({self.top_k}) exceeds pool_size ({self.pool_size})")
            return self

    needs = frozenset[Need]({"vit", "boundaries"})
    from_scratch: ClassVar[Mapping[str, Any]] = AS_PUBLISHED
    reads_pixels = True
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine, shape: tuple[int, ...]) -> None:
        super().__init__(settings, engine)
        self.pool = PromptPool(settings.pool_size, settings.top_k, shape, settings.start)
        self.head = LinearHead(engine.backbone.width, initialise=normal_weights)
        self.trained_slots: int | None = None

    @abstractmethod
    def prompted(self, pixels: Tensor, prompts: Tensor) -> Tensor:
        """Features under the chosen prompts, (B, top_k, *shape)."""

    def check(self, stage: Stage) -> None:
        super().check(stage)
        require_learnable(self.name, stage, self.settings.head_start == "means")

    def grow(self, layout: Layout) -> None:
        self.head.grow(layout.total)
        slots = self.pool.slots(layout.index)
        self.trained_slots = slots.stop if slots and self.settings.stage_slots else None

    def learn(self, stage: Stage) -> None:
        settings, pool, present = self.settings, self.pool, stage.present
        if settings.inherit_prompts:
            pool.inherit(pool.prompts, stage.index)
        if settings.inherit_keys:
            pool.inherit(pool.keys, stage.index)
        own = pool.slots(stage.index) if settings.stage_slots else None
        self._start_rows(stage)

        def choose(batch: Batch) -> Batch:
            queries = torch.cat(
                [*self.engine.map_micro_batches(self.engine.backbone.net, batch.pixels)]
            )
            choices = pool.nearest(queries)
            if own:
                slots = torch.arange(own.start, own.stop, device=queries.device)
                choices = slots.expand_as(choices)
            elif settings.batch_vote:
                choices = vote(choices)
            return batch.with_extras(queries=queries, choices=choices)

        def loss(batch: Batch) -> dict[str, Tensor]:
            queries, choices = batch.extras["queries"], batch.extras["choices"]
            logits = self._logits(batch.pixels, choices)
            return {
                "ce": local_cross_entropy(logits, batch.labels, present),
                "pull": -settings.pull * pool.similarity(queries, choices),
            }

        Trainer(self.engine, self, settings).fit(loss, stage.images.augmented(), choose)
        # A softmax over one stage's classes leaves rows that no other stage's can be compared with.
        self._start_rows(stage)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"queries": PRETRAINED}

    def forward(self, inputs: Inputs) -> Scores:
        choices = self.pool.nearest(inputs["queries"], self.trained_slots)
        return {"head": self._logits(inputs["pixels"], choices)}

    def pooled_scores(self, images: ImageSet) -> Scores:
        if not self.settings.batch_vote:
            return {}
        batches = self._choices(images).split(self.settings.batch_size)
        voted = torch.cat([vote(batch) for batch in batches])
        return self.engine.score(
            lambda pixels, rows: {"batch-vote (leaks labels)": self._logits(pixels, voted[rows])},
            images,
        )

    def prompt_weights(self, images: ImageSet) -> Tensor:
        return F.one_hot(self._choices(images), self.settings.pool_size).sum(1).float().cpu()

    def _choices(self, images: ImageSet) -> Tensor:
        return self.pool.nearest(self.encode(images).to(self.engine.device), self.trained_slots)

    def _start_rows(self, stage: Stage) -> None:
        def encode(images: ImageSet) -> Tensor:
            choices = self._choices(images)

            def prompted(pixels: Tensor, rows: slice) -> dict[str, Tensor]:
                return {"features": self.prompted(pixels, self.pool(choices[rows]))}

            return self.engine.score(prompted, images)["features"]

        self.settings.start_rows(self.head, stage.images, stage.known, encode)

    def _logits(self, pixels: Tensor, choices: Tensor) -> Tensor:
        return self.head(self.prompted(pixels, self.pool(choices)))
