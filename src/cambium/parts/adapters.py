"""Small trained additions to a frozen ViT: their base class, adapters, and scale and shift."""

from abc import ABC, abstractmethod
from typing import Any, Self, get_args

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cambium.engine.randomness import Dropout
from cambium.errors import UnsuitableError
from cambium.nets.backbone import Backbone
from cambium.nets.insertions import BlockInsertions as BlockInsertions  # for `cambium.parts`
from cambium.nets.insertions import Insertions as Insertions
from cambium.nets.insertions import Projection, Site
from cambium.nets.net import Net
from cambium.settings import Settings


def projections(backbone: Backbone, site: Projection, net: Net | None = None) -> list[nn.Linear]:
    """Return the linear layer at `site` of each block, in the backbone or in a copy of its net."""
    blocks = [(net or backbone.net).model.blocks[index] for index in range(backbone.depth)]
    if site in ("qkv", "proj"):
        return [getattr(block.attn, site) for block in blocks]
    if type(blocks[0].mlp).__name__ != "Mlp":
        raise UnsuitableError(f"This method needs a plain MLP, unlike {backbone.name}'s.")
    return [getattr(block.mlp, site) for block in blocks]


class Adaptation(nn.Module, ABC):
    """A module from pixels to features: the frozen ViT under a subclass's `insertions`.

    The ViT is not among its parameters, so training, copying and saving it are cheap.

    Args:
        backbone: The engine's backbone, which must be a plain ViT.

    Example:
        ```python
        class ShiftedPatches(Adaptation):
            def __init__(self, backbone):
                super().__init__(backbone)
                self.shift = nn.Parameter(torch.zeros(backbone.width))

            def insertions(self):
                return Insertions(after_patches=lambda patches: patches + self.shift)
        ```
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    @abstractmethod
    def insertions(self) -> Insertions:
        """Return what to put into the ViT. It is called in every forward pass."""

    def forward(self, pixels: Tensor, **options: Any) -> Tensor:
        """Return the features. `options` are the ViT's, such as `taps` and `readout`."""
        return self.backbone.net(pixels, self.insertions(), **options)


class AdapterSettings(Settings):
    """The settings of `Adapters`, for a method's own to extend."""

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
        self.down = nn.Linear(width, bottleneck)
        self.up = nn.Linear(bottleneck, width)
        self.dropout = Dropout(dropout)
        self.scale = scale
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.scale * self.up(self.dropout(self.down(tokens).relu()))


class Adapters(Adaptation):
    """A bottleneck adapter beside the MLP of every block. It changes nothing at the start.

    Args:
        backbone: The engine's backbone.
        bottleneck: The width inside an adapter.
        scale: Multiplies an adapter's output.
        dropout: The rate of dropout inside an adapter.

    Example:
        ```python
        self.net = Adapters(engine.backbone, bottleneck=64, scale=0.1, dropout=0.1)
        ```
    """

    def __init__(self, backbone: Backbone, bottleneck: int, scale: float, dropout: float) -> None:
        super().__init__(backbone)
        self.blocks = nn.ModuleList(
            Adapter(backbone.width, bottleneck, scale, dropout) for _ in range(backbone.depth)
        )

    @classmethod
    def from_settings(cls, backbone: Backbone, settings: AdapterSettings) -> Self:
        """Return the adapters that a method's settings describe."""
        return cls(backbone, settings.bottleneck, settings.adapter_scale, settings.dropout)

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
    """A scale and a shift after every linear layer and LayerNorm (SSF, Lian et al., 2022).

    Args:
        backbone: The engine's backbone.

    Example:
        ```python
        self.net = ScalesAndShifts(engine.backbone)
        ```
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        width = backbone.width
        hidden = projections(backbone, "fc1")[0].out_features
        widths = dict.fromkeys(get_args(Site), width) | {"qkv": 3 * width, "fc1": hidden}
        self.patches = ScaleShift(width)
        self.norm = ScaleShift(width)
        self.blocks = nn.ModuleList(
            nn.ModuleDict({site: ScaleShift(size) for site, size in widths.items()})
            for _ in range(backbone.depth)
        )

    def insertions(self) -> Insertions:
        blocks = {}
        for index, layers in enumerate(self.blocks):
            after = {site: layers.get_submodule(site) for site in get_args(Site)}
            blocks[index] = BlockInsertions(after=after)
        return Insertions(blocks=blocks, after_patches=self.patches, after_norm=self.norm)
