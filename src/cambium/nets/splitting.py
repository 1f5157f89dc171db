"""Cutting a net before its last block, for methods that share the rest."""

import copy

from torch import Tensor, nn

from cambium.errors import UnsuitableError
from cambium.nets import kernels
from cambium.nets.backbone import Backbone
from cambium.nets.vit import ViT


def split_last_block(backbone: Backbone) -> tuple[nn.Module, nn.Module]:
    """Return trainable copies of the trunk and the tail: tail(trunk(pixels)) is the feature."""
    net = backbone.trainable_copy()
    model = net.model
    if isinstance(net, ViT):
        last = model.blocks[-1:]
        model.blocks = model.blocks[:-1]
        tail = copy.deepcopy(model, {id(model.blocks): last, id(model.patch_embed): nn.Identity()})
        tail.pos_embed = tail.cls_token = tail.reg_token = None
        model.norm = model.fc_norm = tail.norm_pre = nn.Identity()
        model.attn_pool = None
        return _Tokens(net), ViT(tail)
    if not hasattr(model, "layer4"):
        raise UnsuitableError(f"Only a ViT or a ResNet can be split, not {backbone.name}.")
    name = "layer3" if isinstance(model.layer4, nn.Identity) else "layer4"
    tail = _AtPrecision(model.get_submodule(name), model.global_pool)
    model.global_pool = nn.Identity()
    model.set_submodule(name, nn.Identity())
    return net, tail


class _Tokens(nn.Module):
    def __init__(self, net: ViT) -> None:
        super().__init__()
        self.net = net

    def forward(self, pixels: Tensor) -> Tensor:
        return self.net(pixels, readout="tokens")


class _AtPrecision(nn.Sequential):
    def forward(self, maps: Tensor) -> Tensor:
        with kernels.autocast(maps.device):
            for layer in self:
                maps = layer(maps)
        return maps.float()
