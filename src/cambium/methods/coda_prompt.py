"""CODA-Prompt: a prefix is a weighted sum of components, of which each stage adds some.

Smith et al., "CODA-Prompt: COntinual Decomposed Attention-based Prompting for Rehearsal-Free
Continual Learning", arXiv 2211.13218.
"""

from collections.abc import Mapping
from typing import Literal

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
from cambium.methods.base.prompt import map_prompted
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning, require_learnable
from cambium.nets.insertions import BlockInsertions, Insertions
from cambium.parts.heads import LinearHead, torch_default
from cambium.parts.losses import local_cross_entropy
from cambium.parts.prompts import PromptComponents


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
    from_scratch = AS_PUBLISHED | {"lr": 1e-3}
    reads_pixels = True
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        blocks = len(settings.blocks)
        width = engine.backbone.width
        self.keys = PromptComponents(blocks, width)
        self.attention = PromptComponents(blocks, width)
        self.prompts = PromptComponents(blocks, settings.length * width)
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

        def loss(batch: Batch) -> dict[str, Tensor]:
            queries = self.engine.backbone.net(batch.pixels)
            logits = self.head(self._prompted(batch.pixels, queries))
            terms = {"ce": local_cross_entropy(logits, batch.labels, present)}
            if weight := self.settings.orthogonality:
                penalties = [c.penalty() for c in (self.keys, self.attention, self.prompts)]
                terms["orthogonality"] = weight * torch.stack(penalties).sum()
            return terms

        self.settings.start_rows(self.head, stage.images, stage.known, self._features)
        Trainer(self.engine, self, self.settings).fit(loss, stage.images.augmented())
        # A softmax over one stage's classes leaves rows that no other stage's can be compared with.
        self.settings.start_rows(self.head, stage.images, stage.known, self._features)

    def _weights(self, queries: Tensor) -> Tensor:
        """Return α_j = cos(q ⊙ a_j, k_j) as (block, B, component), without forming any q ⊙ a_j."""
        attention = self.attention().mT
        lengths = (queries.square() @ attention.square()).clamp(min=1e-24).sqrt()
        return queries @ (attention * F.normalize(self.keys(), dim=-1).mT) / lengths

    def _prompted(self, pixels: Tensor, queries: Tensor) -> Tensor:
        """Return the features under the prefixes Σ_j α_j P_j."""
        prefixes = (self._weights(queries) @ self.prompts()).unflatten(2, (2, -1, queries.shape[1]))
        blocks = {
            block: BlockInsertions(prefix=(prefix[:, 0], prefix[:, 1]))
            for block, prefix in zip(self.settings.blocks, prefixes, strict=True)
        }
        return self.engine.backbone.net(pixels, Insertions(blocks=blocks))

    def _features(self, images: ImageSet) -> Tensor:
        queries = self.encode(images).to(self.engine.device)
        return map_prompted(self.engine, self._prompted, images, queries)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return {"queries": PRETRAINED}

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.head(self._prompted(inputs["pixels"], inputs["queries"]))}

    @torch.no_grad()
    def prompt_weights(self, images: ImageSet) -> Tensor:
        """Return (images, components): the size of each weight α, averaged over the blocks."""
        return self._weights(self.encode(images).to(self.engine.device)).abs().mean(0).cpu()
