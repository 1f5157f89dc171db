"""Trained additions to the attention of a ViT's first blocks, as LAE calibrates them."""

import torch
from torch import Tensor, nn

from cambium.nets import kernels
from cambium.nets.backbone import Backbone
from cambium.nets.insertions import BlockInsertions, Insertions
from cambium.parts.adaptations import Adaptation


class CalibratedPrefixes(Adaptation):
    """Keys and values whose attention weights sum to 1, however little the softmax gave them."""

    def __init__(self, backbone: Backbone, length: int, blocks: int) -> None:
        super().__init__(backbone)
        self.length = length
        self.prefixes = nn.Parameter(0.01 * torch.rand(blocks, 2, 1, length, backbone.width))
        self.scales = nn.Parameter(torch.ones(blocks, 2, 1, 1, 1))

    def insertions(self) -> Insertions:
        blocks = {
            index: BlockInsertions(prefix=(keys, values), attention=self._attend)
            for index, (keys, values) in enumerate(self.scales * self.prefixes)
        }
        return Insertions(blocks=blocks)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        weights = kernels.attention_weights(q, k)
        own = weights[..., : self.length]
        raised = own / own.sum(-1, keepdim=True).clamp(min=1e-12)
        return weights @ v + (raised - own) @ v[:, :, : self.length]


class AttentionAdapters(Adaptation):
    """s U GELU(D x) beside the attention, with a trained s; zero at the start."""

    def __init__(self, backbone: Backbone, bottleneck: int, blocks: int) -> None:
        super().__init__(backbone)
        self.blocks, self.scales = nn.ModuleList(), nn.Parameter(torch.ones(blocks))
        for _ in range(blocks):
            down, up = nn.Linear(backbone.width, bottleneck), nn.Linear(bottleneck, backbone.width)
            for parameter in (down.bias, *up.parameters()):
                nn.init.zeros_(parameter)
            self.blocks.append(nn.Sequential(down, nn.GELU(), up))

    def insertions(self) -> Insertions:
        return Insertions(blocks=dict(enumerate(map(_beside_attention, self.blocks, self.scales))))


def _beside_attention(adapter: nn.Module, scale: Tensor) -> BlockInsertions:
    entering = []

    def keep(x: Tensor) -> Tensor:
        entering.append(x)
        return x

    def add(y: Tensor) -> Tensor:
        return y + scale * adapter(entering.pop()[:, : y.shape[1]])

    return BlockInsertions(after={"norm1": keep, "proj": add})
