"""Low-rank updates of a ViT's projections (LoRA, Hu et al., 2021), one set for each stage."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.nets.backbone import Backbone
from cambium.nets.insertions import BlockInsertions, Insertions, Projection
from cambium.parts.adaptations import Adaptation, projections

Target = Literal["q", "k", "v", "kv", "qkv", "proj", "fc1", "fc2", "mlp"]
"""A projection, or some of the attention's three. `mlp` is a branch beside the whole MLP."""


class Pair(nn.Module):
    """The factors of B A for several blocks. A is uniform in ±1 / √inputs and B is zero."""

    def __init__(self, blocks: int, inputs: int, rank: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.down = nn.Parameter(torch.empty(blocks, rank, inputs).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(blocks, outputs, rank))


class LowRankUpdates(Adaptation):
    """Adds Σ_t w_t B_t A_t to each target in the first `blocks`. Only the newest pair trains."""

    def __init__(
        self,
        backbone: Backbone,
        targets: Sequence[Target],
        rank: int,
        scale: float = 1.0,
        blocks: int | None = None,
    ) -> None:
        super().__init__(backbone)
        self.targets, self.rank, self.scale = targets, rank, scale
        self.depth = min(backbone.depth, blocks or backbone.depth)
        self.stages: Any = nn.ModuleList()
        self.grow()

    def grow(self) -> None:
        self.stages.requires_grad_(False)
        self.stages.append(nn.ModuleDict({target: self._pair(target) for target in self.targets}))

    def weight(self, stage: int, pair: Pair) -> Tensor | float:
        """w_t; a tensor must broadcast against (blocks, outputs, rank)."""
        return self.scale

    def insertions(self) -> Insertions:
        """The pairs of a site are laid side by side, so all of them take two products."""
        downs, ups = defaultdict(list), defaultdict(list)
        for stage, pairs in enumerate(self.stages):
            for target, pair in pairs.items():
                site, up = _site(target), self.weight(stage, pair) * pair.up
                if site == "qkv":
                    before = "qkv".index(target) * self.backbone.width
                    up = F.pad(up, (0, 0, before, 3 * self.backbone.width - before - up.shape[1]))
                downs[site].append(pair.down)
                ups[site].append(up)
        updates: list[dict[Any, Any]] = [{} for _ in range(self.depth)]
        for site in downs:
            factors = zip(torch.cat(downs[site], 1), torch.cat(ups[site], 2), strict=True)
            for of_block, (down, up) in zip(updates, factors, strict=True):
                of_block[site] = partial(_through, down, up)
        return Insertions(blocks={i: self._block(i, beside) for i, beside in enumerate(updates)})

    def _block(self, index: int, beside: dict[Any, Any]) -> BlockInsertions:
        if (branch := beside.pop("mlp", None)) is None:
            return BlockInsertions(beside=beside)
        layers = self.backbone.net.model.blocks[index]
        return BlockInsertions(beside=beside, adapter=lambda x: layers.ls2(branch(layers.norm2(x))))

    def _pair(self, target: Target) -> Pair:
        width, site = self.backbone.width, _site(target)
        if site in ("qkv", "mlp"):
            return Pair(self.depth, width, self.rank, width * (len(target) if site == "qkv" else 1))
        layer = projections(self.backbone, site)[0]
        return Pair(self.depth, layer.in_features, self.rank, layer.out_features)


def _site(target: Any) -> Projection | Literal["mlp"]:
    return "qkv" if target in "qkv" else target


def _through(down: Tensor, up: Tensor, x: Tensor) -> Tensor:
    return F.linear(F.linear(x, down), up)
