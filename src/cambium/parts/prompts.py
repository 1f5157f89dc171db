"""A pool of prompts that an image chooses from by its query (Wang et al., 2022)."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from cambium.parts.heads import cosine

Start = Literal["uniform", "zero"]


def prompt_parameter(shape: Sequence[int], start: Start) -> nn.Parameter:
    return nn.Parameter(2 * torch.rand(*shape) - 1 if start == "uniform" else torch.zeros(*shape))


def vote(choices: Tensor) -> Tensor:
    """Gives every row of (B, k) the k indices named most often; the lower index wins a tie."""
    counts = torch.bincount(choices.flatten())
    winners = counts.argsort(descending=True, stable=True)[: choices.shape[1]]
    return winners.expand_as(choices)


class PromptPool(nn.Module):
    """Prompts of any shape, each with a key. Stage t's slots are t k .. (t + 1) k - 1."""

    def __init__(self, size: int, top_k: int, shape: Sequence[int], start: Start) -> None:
        super().__init__()
        self.top_k = top_k
        self.prompts = prompt_parameter((size, *shape), start)
        self.keys = prompt_parameter((size, shape[-1]), start)

    def slots(self, stage: int) -> slice | None:
        """None once the pool is used up."""
        slots = slice(stage * self.top_k, (stage + 1) * self.top_k)
        return slots if slots.start >= 0 and slots.stop <= len(self.keys) else None

    @torch.no_grad()
    def inherit(self, parameter: nn.Parameter, stage: int) -> None:
        """Starts a stage's slots of `prompts` or `keys` from the previous stage's."""
        if (own := self.slots(stage)) and (previous := self.slots(stage - 1)):
            parameter[own] = parameter[previous]

    def nearest(self, queries: Tensor, among: int | None = None) -> Tensor:
        """(B, k) indices of the closest keys among the first `among`."""
        return cosine(queries, self.keys[:among]).topk(self.top_k).indices

    def similarity(self, queries: Tensor, choices: Tensor) -> Tensor:
        """Σ_j cos(q, k_j) over an image's choices, averaged over the batch."""
        return cosine(queries, self.keys).gather(1, choices).sum(1).mean()

    def forward(self, choices: Tensor) -> Tensor:
        """(B, k, *shape). Unlike indexing, its gradient is the same from run to run."""
        weights = nn.functional.one_hot(choices, len(self.prompts)).to(self.prompts.dtype)
        return torch.tensordot(weights, self.prompts, 1)
