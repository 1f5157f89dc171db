"""Small trained additions to a frozen ViT. Each maps pixels to features."""

from typing import Any, Literal, Self, get_args

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cambium.engine.randomness import Dropout
from cambium.errors import UnsuitableError
from cambium.nets.backbone import Backbone
from cambium.nets.insertions import BlockInsertions, Insertions, Projection, Site
from cambium.nets.net import Net
from cambium.settings import Settings


def projections(backbone: Backbone, site: Projection, net: Net | None = None) -> list[nn.Linear]:
    """That layer of each block, in the backbone or in a copy of it."""
    blocks = [(net or backbone.net).model.blocks[index] for index in range(backbone.depth)]
    if site in ("qkv", "proj"):
        return [getattr(block.attn, site) for block in blocks]
    if type(blocks[0].mlp).__name__ != "Mlp":
        raise UnsuitableError(f"This method needs a plain MLP, unlike {backbone.name}'s.")
    return [getattr(block.mlp, site) for block in blocks]


class Adaptation(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def insertions(self) -> Insertions:
        raise NotImplementedError

    def forward(self, pixels: Tensor, **reading: Any) -> Tensor:
        return self.backbone.net(pixels, self.insertions(), **reading)


class AdapterShape(Settings):
    bottleneck: PositiveInt = 64
    """The width inside an adapter."""
    adapter_scale: PositiveFloat = 0.1
    """Multiplies an adapter's output."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Inside an adapter."""


class Adapter(nn.Module):
    """s (U dropout(ReLU(D h + b)) + b'), zero at the start (AdaptFormer, Chen et al., 2022)."""

    def __init__(self, width: int, bottleneck: int, scale: float, dropout: float) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, bottleneck), nn.Linear(bottleneck, width)
        self.dropout, self.scale = Dropout(dropout), scale
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.scale * self.up(self.dropout(self.down(tokens).relu()))


class Adapters(Adaptation):
    """An adapter beside the MLP of every block."""

    def __init__(self, backbone: Backbone, bottleneck: int, scale: float, dropout: float) -> None:
        super().__init__(backbone)
        self.blocks = nn.ModuleList(
            Adapter(backbone.width, bottleneck, scale, dropout) for _ in range(backbone.depth)
        )

    @classmethod
    def shaped(cls, backbone: Backbone, shape: AdapterShape) -> Self:
        return cls(backbone, shape.bottleneck, shape.adapter_scale, shape.dropout)

    def insertions(self) -> Insertions:
        return Insertions(blocks={i: BlockInsertions(adapter=a) for i, a in enumerate(self.blocks)})


class ScaleShift(nn.Module):
    """γ ⊙ y + β per channel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(1 + 0.02 * torch.randn(width))
        self.shift = nn.Parameter(0.02 * torch.randn(width))

    def forward(self, y: Tensor) -> Tensor:
        # In y's precision, which holds γ - 1 far more finely than it would hold γ.
        return torch.addcmul(y + self.shift.to(y.dtype), y, (self.scale - 1).to(y.dtype))


class ScalesAndShifts(Adaptation):
    """Scale and shift after every linear layer and LayerNorm (SSF, Lian et al., 2022)."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        width, hidden = backbone.width, projections(backbone, "fc1")[0].out_features
        widths = dict.fromkeys(get_args(Site), width) | {"qkv": 3 * width, "fc1": hidden}
        self.patches, self.norm = ScaleShift(width), ScaleShift(width)
        self.blocks = nn.ModuleList(
            nn.ModuleDict({site: ScaleShift(size) for site, size in widths.items()})
            for _ in range(backbone.depth)
        )

    def insertions(self) -> Insertions:
        blocks = {
            index: BlockInsertions(
                after={site: sites.get_submodule(site) for site in get_args(Site)}
            )
            for index, sites in enumerate(self.blocks)
        }
        return Insertions(blocks=blocks, after_patches=self.patches, after_norm=self.norm)


class VisualPrompts(Adaptation):
    """Trained tokens: one set carried through, or a set for each block (VPT, Jia et al., 2022)."""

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
