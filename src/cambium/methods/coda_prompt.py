"""CODA-Prompt: a prefix is a weighted sum of components, of which each stage adds some.

Smith et al., "CODA-Prompt: COntinual Decomposed Attention-based Prompting for Rehearsal-Free
Continual Learning", arXiv 2211.13218.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.encoders.image import PRETRAINED, EncoderSpec
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import QuarterCosine
from cambium.engine.trainer import Trainer
from cambium.errors import UnsuitableError
from cambium.methods.base.method import Inputs, Method, Scores
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning, require_learnable
from cambium.nets.insertions import BlockInsertions, Insertions
from cambium.parts.components import Components
from cambium.parts.heads import LinearHead, torch_default
from cambium.parts.losses import local_cross_entropy


@register("coda-prompt")
class CodaPrompt(Method):
    """Builds each image's prefixes for a frozen ViT from components, weighted by attention."""

    class Settings(Tuning, QuarterCosine, Method.Settings):
        epochs: NonNegativeInt = 20
        batch_size: PositiveInt = 128
        drop_last: bool = True
        optimizer: Literal["sgd", "adam", "adamw"] = "adam"
        lr: PositiveFloat = 0.01
        schedule: Literal["constant", "step", "cosine"] = "cosine"
        components: PositiveInt = 100
        """Components in each block, shared equally among the planned stages."""
        length: int = Field(8, gt=0, multiple_of=2)
        """Vectors in a component: half for keys, half for values."""
        blocks: tuple[NonNegativeInt, ...] = Field((0, 1, 2, 3, 4), min_length=1)
        """The blocks with a prefix."""
        orthogonality: NonNegativeFloat = 0.0
        """The weight of the penalty on components that are not orthonormal."""

    needs = frozenset({"vit", "boundaries", "plan"})
    from_scratch: ClassVar[Mapping[str, Any]] = {**AS_PUBLISHED, "lr": 1e-3}
    reads_pixels = True
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        blocks, width = len(settings.blocks), engine.backbone.width
        self.keys, self.attention = Components(blocks, width), Components(blocks, width)
        self.prompts = Components(blocks, settings.length * width)
        self.head = LinearHead(width, initialise=torch_default)

    def check(self, stage: Stage) -> None:
        super().check(stage)
        require_learnable(self.name, stage, self.settings.head_start == "means")
        if stage.plan and stage.plan.stages > self.settings.components:
            raise UnsuitableError(
                f"{stage.plan.stages} stages cannot share {self.settings.components} components."
            )

    def grow(self, layout: Layout) -> None:
        assert layout.plan is not None
        for components in (self.keys, self.attention, self.prompts):
            components.grow(self.settings.components // layout.plan.stages)
        self.head.grow(layout.total)

    def learn(self, stage: Stage) -> None:
        present = stage.present
        self._start_rows(stage)

        def loss(batch: Batch) -> dict[str, Tensor]:
            queries = self.engine.backbone.net(batch.pixels)
            logits = self({"pixels": batch.pixels, "queries": queries})["head"]
            terms = {"ce": local_cross_entropy(logits, batch.labels, present)}
            if weight := self.settings.orthogonality:
                penalties = [c.penalty() for c in (self.keys, self.attention, self.prompts)]
                terms["orthogonality"] = weight * torch.stack(penalties).sum()
            return terms

        Trainer(self.engine, self, self.settings).fit(loss, stage.images.augmented())
        # A softmax over one stage's classes leaves rows that no other stage's can be compared with.
        self._start_rows(stage)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"queries": PRETRAINED}

    @torch.no_grad()
    def prompt_weights(self, images: ImageSet) -> Tensor:
        return self._weights(self.encode(images).to(self.engine.device)).abs().mean(0).cpu()

    def _weights(self, queries: Tensor) -> Tensor:
        """α_j = cos(q ⊙ a_j, k_j), as (block, B, component), without forming any q ⊙ a_j."""
        attention = self.attention().mT
        lengths = (queries.square() @ attention.square()).clamp(min=1e-24).sqrt()
        return queries @ (attention * F.normalize(self.keys(), dim=-1).mT) / lengths

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.head(self._prompted(inputs["pixels"], inputs["queries"]))}

    def _start_rows(self, stage: Stage) -> None:
        def encode(images: ImageSet) -> Tensor:
            queries = self.encode(images).to(self.engine.device)

            def prompted(pixels: Tensor, rows: slice) -> dict[str, Tensor]:
                return {"features": self._prompted(pixels, queries[rows])}

            return self.engine.score(prompted, images)["features"]

        self.settings.start_rows(self.head, stage.images, stage.known, encode)

    def _prompted(self, pixels: Tensor, queries: Tensor) -> Tensor:
        prefixes = (self._weights(queries) @ self.prompts()).unflatten(2, (2, -1, queries.shape[1]))
        blocks = {
            block: BlockInsertions(prefix=(prefix[:, 0], prefix[:, 1]))
            for block, prefix in zip(self.settings.blocks, prefixes, strict=True)
        }
        return self.engine.backbone.net(pixels, Insertions(blocks=blocks))
