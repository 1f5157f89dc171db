"""Low-rank updates of a ViT's projections (LoRA, Hu et al., 2021), and their inputs' moments."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.engine.core import Engine
from cambium.nets import kernels, onednn
from cambium.nets.backbone import Backbone
from cambium.nets.insertions import BlockInsertions, Insertions, Projection, Site
from cambium.nets.vit import UNTOUCHED
from cambium.parts.adapters import Adaptation, projections

LoRATarget = Literal["q", "k", "v", "kv", "qkv", "proj", "fc1", "fc2", "mlp"]
"""A projection, or some of the attention's three. `mlp` is a branch beside the whole MLP."""
TokenMoments = dict[tuple[Site, int], tuple[Tensor, Tensor]]
"""By site and block, the first moment (D,) and the second (D, D) of the tokens there."""


class LoRAFactors(nn.Module):
    """The factors of B A for several blocks. A is uniform in ±1 / √inputs and B is zero."""

    def __init__(self, blocks: int, inputs: int, rank: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.down = nn.Parameter(torch.empty(blocks, rank, inputs).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(blocks, outputs, rank))


class LoRA(Adaptation):
    """The frozen ViT with low-rank updates Σ_t w_t B_t A_t added to some of its projections.

    It starts with one update, which is zero. `grow` adds another, and only the newest trains.

    Args:
        backbone: The engine's backbone.
        targets: Any of `q`, `k`, `v`, `kv`, `qkv`, `proj`, `fc1` and `fc2`; and `mlp` for a
            branch beside the whole MLP.
        rank: The rank of each update.
        scale: w_t, which multiplies every update.
        blocks: Update only so many of the first blocks.

    Example:
        ```python
        self.net = LoRA(engine.backbone, ["q", "v"], rank=8)
        features = self.net(batch.pixels)
        ```
    """

    def __init__(
        self,
        backbone: Backbone,
        targets: Sequence[LoRATarget],
        rank: int,
        scale: float = 1.0,
        blocks: int | None = None,
    ) -> None:
        super().__init__(backbone)
        self.targets = targets
        self.rank = rank
        self.scale = scale
        self.depth = min(backbone.depth, blocks or backbone.depth)
        self.stages: Any = nn.ModuleList()
        self.grow()

    def grow(self) -> None:
        """Freeze the updates so far, and add a new one."""
        self.stages.requires_grad_(False)
        self.stages.append(nn.ModuleDict({each: self._new_factors(each) for each in self.targets}))

    def weight(self, stage: int, factors: LoRAFactors) -> Tensor | float:
        """Return w_t. A tensor must broadcast against (blocks, outputs, rank)."""
        return self.scale

    def insertions(self) -> Insertions:
        # The factors of a site are laid side by side, so all its updates take two products.
        downs, ups = defaultdict(list), defaultdict(list)
        for stage, by_target in enumerate(self.stages):
            for target, factors in by_target.items():
                site = _site(target)
                up = self.weight(stage, factors) * factors.up
                if site == "qkv":
                    before = "qkv".index(target) * self.backbone.width
                    up = F.pad(up, (0, 0, before, 3 * self.backbone.width - before - up.shape[1]))
                downs[site].append(factors.down)
                ups[site].append(up)
        updates: list[dict[Any, Any]] = [{} for _ in range(self.depth)]
        for site in downs:
            joined = zip(torch.cat(downs[site], 1), torch.cat(ups[site], 2), strict=True)
            for of_block, (down, up) in zip(updates, joined, strict=True):
                of_block[site] = partial(_low_rank_product, down, up)
        return Insertions(blocks={i: self._block(i, beside) for i, beside in enumerate(updates)})

    def _block(self, index: int, beside: dict[Any, Any]) -> BlockInsertions:
        if (branch := beside.pop("mlp", None)) is None:
            return BlockInsertions(beside=beside)
        layers = self.backbone.net.model.blocks[index]
        return BlockInsertions(beside=beside, adapter=lambda x: layers.ls2(branch(layers.norm2(x))))

    def _new_factors(self, target: LoRATarget) -> LoRAFactors:
        width = self.backbone.width
        site = _site(target)
        if site in ("qkv", "mlp"):
            outputs = width * len(target) if site == "qkv" else width
            return LoRAFactors(self.depth, width, self.rank, outputs)
        layer = projections(self.backbone, site)[0]
        return LoRAFactors(self.depth, layer.in_features, self.rank, layer.out_features)


def _site(target: Any) -> Projection | Literal["mlp"]:
    return "qkv" if target in "qkv" else target


def _low_rank_product(down: Tensor, up: Tensor, x: Tensor) -> Tensor:
    return F.linear(F.linear(x, down), up)


def token_moments(
    engine: Engine,
    net: nn.Module,
    insertions: Insertions,
    sites: Sequence[Site],
    images: ImageSet,
    phase: str,
) -> TokenMoments:
    """Return the means of x and of xxᵀ over the tokens that leave `sites` in one augmented pass."""

    def batch_sums(pixels: Tensor) -> TokenMoments:
        sums = {}

        def record(key: tuple[Site, int], tokens: Tensor) -> Tensor:
            x = tokens.flatten(0, 1).float()
            with kernels.computing_in(torch.float32), kernels.autocast(x.device):
                squares = onednn.product(x.T.contiguous(), x)
            sums[key] = (x.sum(0) / tokens.shape[1], squares / tokens.shape[1])
            return tokens

        blocks = {}
        for index in range(engine.backbone.depth):
            after = {site: partial(record, (site, index)) for site in sites}
            blocks[index] = replace(insertions.blocks.get(index, UNTOUCHED), after=after)
        net(pixels, replace(insertions, blocks=blocks), readout="tokens")
        return sums

    batches = engine.map_batches(batch_sums, images.augmented(), phase)
    totals = next(batches)
    for batch in batches:
        for key, sums in batch.items():
            for total, more in zip(totals[key], sums, strict=True):
                total.add_(more)
    return {key: (x / len(images), xx / len(images)) for key, (x, xx) in totals.items()}
