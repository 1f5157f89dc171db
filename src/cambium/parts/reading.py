"""Which of a ViT's blocks an analytic head reads."""

from dataclasses import asdict

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from cambium.engine.encoding import PRETRAINED, Pretrained, WithPatches
from cambium.nets.backbone import Backbone
from cambium.settings import Settings


class Reading(Settings):
    """A net that is no plain ViT gives its last features alone."""

    blocks: PositiveInt = 1
    """The features of so many of a ViT's last blocks, side by side."""
    patch_blocks: NonNegativeInt = 0
    """And the mean patch token of so many blocks before the last, as one more feature."""

    def encoder(self, backbone: Backbone) -> Pretrained:
        depth = backbone.description.depth or 1
        taps = tuple(range(-min(self.blocks, depth), -1))
        patch_taps = tuple(range(-min(self.patch_blocks + 1, depth), -1))
        return WithPatches(taps, patch_taps=patch_taps) if patch_taps else Pretrained(taps)

    def feature_width(self, backbone: Backbone) -> int:
        encoder = self.encoder(backbone)
        return backbone.width * (1 + len(encoder.taps) + isinstance(encoder, WithPatches))


class Tapped(nn.Module):
    """An adapted net that is read as `like` reads the untouched one."""

    def __init__(self, net: nn.Module, like: Pretrained) -> None:
        super().__init__()
        self.net, self.options = net, {} if like == PRETRAINED else asdict(like)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.net(pixels, **self.options)
