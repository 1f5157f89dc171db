"""The first two moments of the tokens that enter a ViT's attention or MLP."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from cambium.data.images import ImageSet
from cambium.engine.core import Engine
from cambium.nets import kernels, onednn
from cambium.nets.insertions import Insertions
from cambium.nets.vit import UNTOUCHED

Norm = Literal["norm1", "norm2"]
Key = tuple[Norm, int]


def token_moments(
    engine: Engine,
    net: Any,
    insertions: Insertions,
    norms: Sequence[Norm],
    images: ImageSet,
    phase: str,
) -> dict[Key, tuple[Tensor, Tensor]]:
    """By norm and block, the means of x and of xxᵀ over all tokens of one augmented pass."""

    def of_piece(pixels: Tensor) -> dict[Key, tuple[Tensor, Tensor]]:
        sums = {}

        def record(key: Key, tokens: Tensor) -> Tensor:
            x = tokens.flatten(0, 1).float()
            with kernels.computing_in(torch.float32), kernels.autocast(x.device):
                squares = onednn.product(x.T.contiguous(), x)
            sums[key] = (x.sum(0) / tokens.shape[1], squares / tokens.shape[1])
            return tokens

        blocks = {
            index: replace(
                insertions.blocks.get(index, UNTOUCHED),
                after={norm: partial(record, (norm, index)) for norm in norms},
            )
            for index in range(engine.backbone.depth)
        }
        net(pixels, replace(insertions, blocks=blocks), readout="tokens")
        return sums

    pieces = engine.map_batches(of_piece, images.augmented(), phase)
    totals = next(pieces)
    for piece in pieces:
        for key, sums in piece.items():
            for total, more in zip(totals[key], sums, strict=True):
                total.add_(more)
    return {key: (x / len(images), xx / len(images)) for key, (x, xx) in totals.items()}
