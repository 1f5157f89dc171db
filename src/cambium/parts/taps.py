"""Reading features from several of a ViT's blocks."""

from dataclasses import asdict

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from cambium.encoders.image import PRETRAINED, Pretrained, WithPatches
from cambium.nets.backbone import Backbone
from cambium.settings import Settings


class Taps(Settings):
    """The blocks that a head reads. A net that is no plain ViT gives its last features alone."""

    blocks: PositiveInt = 1
    """The features of so many of a ViT's last blocks, side by side."""
    patch_blocks: NonNegativeInt = 0
    """And the mean patch token of each of so many blocks before the last."""

    def encoder(self, backbone: Backbone) -> Pretrained:
        taps, patch_taps = self._taps(backbone)
        return WithPatches(taps, patch_taps=patch_taps) if patch_taps else Pretrained(taps)

    def feature_width(self, backbone: Backbone) -> int:
        return backbone.width * (1 + sum(map(len, self._taps(backbone))))

    def _taps(self, backbone: Backbone) -> list[tuple[int, ...]]:
        depth = backbone.description.depth or 1
        return [tuple(range(-min(n, depth), -1)) for n in (self.blocks, self.patch_blocks + 1)]


class Tapped(nn.Module):
    """An adapted net that is read as `like` reads the untouched one."""

    def __init__(self, net: nn.Module, like: Pretrained) -> None:
        super().__init__()
        self.net, self.options = net, {} if like == PRETRAINED else asdict(like)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.net(pixels, **self.options)
