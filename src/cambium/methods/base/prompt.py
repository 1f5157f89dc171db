"""The base of the methods in which an image's query picks prompts from a pool for a frozen ViT."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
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
from cambium.methods.base.method import Inputs, Method, Need, Scores
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning, require_learnable
from cambium.parts.heads import LinearHead, normal_weights
from cambium.parts.losses import local_cross_entropy
from cambium.parts.prompts import PromptPool, PromptStart, majority_vote


class PoolMethod(Method):
    """A pool of prompts and a linear head. A subclass says where the prompts enter the ViT."""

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
        start: PromptStart = "uniform"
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
        self.slots: slice | None = None
        """The prompts that the latest stage has to itself, if any."""

    @abstractmethod
    def prompted(self, pixels: Tensor, choices: Tensor) -> Tensor:
        """Return the features under the pool's prompts of these indices, (B, top_k)."""

    def check(self, stage: Stage) -> None:
        super().check(stage)
        require_learnable(self.name, stage, self.settings.head_start == "means")

    def grow(self, layout: Layout) -> None:
        self.head.grow(layout.total)
        self.slots = self.pool.slots(layout.index) if self.settings.stage_slots else None

    def inherit_slots(self, stage: Stage) -> None:
        """Start the stage's prompts and keys from the previous stage's, as the settings say."""
        if self.settings.inherit_prompts:
            self.pool.inherit(self.pool.prompts, stage.index)
        if self.settings.inherit_keys:
            self.pool.inherit(self.pool.keys, stage.index)

    def start_rows(self, stage: Stage) -> None:
        """Start the new classes' rows as `head_start` says, under the prompts as they are now."""

        def encode(images: ImageSet) -> Tensor:
            return map_prompted(self.engine, self.prompted, images, self._choices(images))

        self.settings.start_rows(self.head, stage.images, stage.known, encode)

    def choose_prompts(self, batch: Batch) -> Batch:
        """Add each image's `queries` and `choices` of prompts to a training batch's extras."""
        vit = self.engine.backbone.net
        queries = torch.cat([*self.engine.map_micro_batches(vit, batch.pixels)])
        choices = self.pool.nearest(queries)
        if self.slots:
            indices = torch.arange(self.slots.start, self.slots.stop, device=queries.device)
            choices = indices.expand_as(choices)
        elif self.settings.batch_vote:
            choices = majority_vote(choices)
        return batch.with_extras(queries=queries, choices=choices)

    def pool_loss(self, present: list[int], batch: Batch) -> dict[str, Tensor]:
        """Return the cross-entropy among the present classes, and the pull of keys to queries."""
        queries, choices = batch.extras["queries"], batch.extras["choices"]
        logits = self._logits(batch.pixels, choices)
        ce = local_cross_entropy(logits, batch.labels, present)
        return {"ce": ce, "pull": -self.settings.pull * self.pool.similarity(queries, choices)}

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"queries": PRETRAINED}

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self._logits(inputs["pixels"], self._nearest(inputs["queries"]))}

    def pooled_scores(self, images: ImageSet) -> Scores:
        """Return the scores with batches that vote, which a benchmark reports as an extra."""
        if not self.settings.batch_vote:
            return {}
        batches = self._choices(images).split(self.settings.batch_size)
        voted = torch.cat([majority_vote(batch) for batch in batches])
        return {"batch-vote (leaks labels)": map_prompted(self.engine, self._logits, images, voted)}

    def prompt_weights(self, images: ImageSet) -> Tensor:
        """Return (images, prompts), with 1 for the prompts that an image chooses."""
        return F.one_hot(self._choices(images), self.settings.pool_size).sum(1).float().cpu()

    def _nearest(self, queries: Tensor) -> Tensor:
        """Return each query's choice among the prompts that have been trained."""
        return self.pool.nearest(queries, self.slots.stop if self.slots else None)

    def _choices(self, images: ImageSet) -> Tensor:
        return self._nearest(self.encode(images).to(self.engine.device))

    def _logits(self, pixels: Tensor, choices: Tensor) -> Tensor:
        return self.head(self.prompted(pixels, choices))


def map_prompted(
    engine: Engine, function: Callable[[Tensor, Tensor], Tensor], images: ImageSet, cues: Tensor
) -> Tensor:
    """Apply `function` to images and their rows of `cues`, which decide their prompts."""
    return engine.score(lambda x, rows: {"outputs": function(x, cues[rows])}, images)["outputs"]
