"""Prompts for a frozen ViT: one set for all images, a pool to choose from, or components to mix."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.nets.backbone import Backbone
from cambium.nets.insertions import BlockInsertions, Insertions
from cambium.parts.adapters import Adaptation
from cambium.parts.heads import cosine

PromptStart = Literal["uniform", "zero"]


class VisualPrompts(Adaptation):
    """Trained tokens that every image is given (VPT, Jia et al., 2022).

    Args:
        backbone: The engine's backbone.
        count: The number of tokens in a set.
        deep: Give each block a set of its own. Otherwise one set is carried through all blocks.
        start: How the tokens start.

    Example:
        ```python
        self.net = VisualPrompts(engine.backbone, count=5, deep=True, start="random")
        ```
    """

    def __init__(
        self, backbone: Backbone, count: int, deep: bool, start: Literal["random", "zero"]
    ) -> None:
        super().__init__(backbone)
        self.deep = deep
        tokens = torch.zeros(backbone.depth if deep else 1, 1, count, backbone.width)
        if start == "random":
            bound = (3 / backbone.width) ** 0.5
            tokens.uniform_(-bound, bound)
        self.tokens = nn.Parameter(tokens)

    def insertions(self) -> Insertions:
        if not self.deep:
            return Insertions(prompts=self.tokens[0])
        return Insertions(blocks={i: BlockInsertions(tokens=t) for i, t in enumerate(self.tokens)})


def prompt_parameter(shape: Sequence[int], start: PromptStart) -> nn.Parameter:
    """Return a parameter that is uniform in ±1, or zero."""
    return nn.Parameter(2 * torch.rand(*shape) - 1 if start == "uniform" else torch.zeros(*shape))


def majority_vote(choices: Tensor) -> Tensor:
    """Give every row of (B, k) the k indices that are named most often. The lower wins a tie."""
    counts = torch.bincount(choices.flatten())
    winners = counts.argsort(descending=True, stable=True)[: choices.shape[1]]
    return winners.expand_as(choices)


class PromptPool(nn.Module):
    """Prompts of any shape, which an image chooses by its query and their keys (Wang et al., 2022).

    Args:
        size: The number of prompts.
        top_k: The number k that an image chooses.
        shape: A prompt's shape. Its last axis is as long as a query.
        start: Prompts and keys start `uniform` in ±1, or at `zero`.

    Example:
        ```python
        pool = PromptPool(size=10, top_k=5, shape=(5, backbone.width), start="uniform")
        prompts = pool(pool.nearest(backbone.net(pixels)))
        features = backbone.net(pixels, Insertions(prompts=prompts.flatten(1, 2)))
        ```
    """

    def __init__(self, size: int, top_k: int, shape: Sequence[int], start: PromptStart) -> None:
        super().__init__()
        self.top_k = top_k
        self.prompts = prompt_parameter((size, *shape), start)
        self.keys = prompt_parameter((size, shape[-1]), start)

    def slots(self, stage: int) -> slice | None:
        """Return stage t's slots, t k to (t + 1) k - 1, or None once the pool is used up."""
        slots = slice(stage * self.top_k, (stage + 1) * self.top_k)
        return slots if slots.start >= 0 and slots.stop <= len(self.keys) else None

    @torch.no_grad()
    def inherit(self, parameter: nn.Parameter, stage: int) -> None:
        """Start a stage's slots of `prompts` or `keys` from the previous stage's."""
        if (current := self.slots(stage)) and (previous := self.slots(stage - 1)):
            parameter[current] = parameter[previous]

    def nearest(self, queries: Tensor, among: int | None = None) -> Tensor:
        """Return the indices (B, k) of the closest keys among the first `among`."""
        return cosine(queries, self.keys[:among]).topk(self.top_k).indices

    def similarity(self, queries: Tensor, choices: Tensor) -> Tensor:
        """Return Σ_j cos(q, k_j) over an image's choices, averaged over the batch."""
        return cosine(queries, self.keys).gather(1, choices).sum(1).mean()

    def forward(self, choices: Tensor) -> Tensor:
        """Return the chosen prompts, (B, k, *shape)."""
        # Unlike indexing, a product has the same gradient from run to run.
        weights = F.one_hot(choices, len(self.prompts)).to(self.prompts.dtype)
        return torch.tensordot(weights, self.prompts, 1)


class PromptComponents(nn.Module):
    """Sets of vectors, (sets, count, width), that grow by stage. Only the newest are trained."""

    def __init__(self, sets: int, width: int) -> None:
        super().__init__()
        self.stages = nn.ParameterList()
        self.sets = sets
        self.width = width

    def grow(self, count: int) -> None:
        """Add vectors by Gram-Schmidt. It is only nearly exact, as training bends the old ones."""
        basis = torch.empty(self.sets, 0, self.width)
        if self.stages:
            basis = F.normalize(self().detach().cpu(), dim=-1)
        for _ in range(count):
            draw = torch.randn(self.sets, 1, self.width)
            basis = torch.cat([basis, F.normalize(draw - draw @ basis.mT @ basis, dim=-1)], 1)
        self.stages.requires_grad_(False)
        self.stages.append(nn.Parameter(basis[:, -count:].clone()))

    def forward(self) -> Tensor:
        return torch.cat(list(self.stages), 1)

    def penalty(self) -> Tensor:
        """Return the sum over the sets of mean((X Xᵀ - I)²)."""
        vectors = self()
        identity = torch.eye(vectors.shape[1], device=vectors.device)
        return (vectors @ vectors.mT - identity).square().mean((1, 2)).sum()
