"""What a method can put into a ViT. Insertions are arguments of a call; the net never changes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

Function = Callable[[Tensor], Tensor]
Projection = Literal["qkv", "proj", "fc1", "fc2"]
Site = Literal["norm1", "qkv", "proj", "norm2", "fc1", "fc2"]


@dataclass(frozen=True)
class BlockInsertions:
    """Insertions into one block. B is the batch size, or 1 for what all images share.

    `adapter`, `after` and `beside` must treat each token alone: in the last block they are given
    only the tokens that are read.
    """

    tokens: Tensor | None = None
    """(B, L, D), attended to in this block and then dropped (VPT-deep)."""
    prefix: tuple[Tensor, Tensor] | None = None
    """Keys and values, each (B, L, D), put in front of the block's own after their projection."""
    adapter: Function | None = None
    """Reads the residual stream after attention; its output is added beside the MLP's."""
    after: Mapping[Site, Function] = field(default_factory=dict)
    """Replaces a layer's output y by f(y): scale and shift. At `fc1`, before the activation."""
    beside: Mapping[Projection, Function] = field(default_factory=dict)
    """Adds f(x) to a projection's output: low-rank updates."""
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """Replaces softmax(q kᵀ / √d) v; all four are (B, heads, tokens, d)."""
    block: Function | None = None
    """Replaces the whole block."""


@dataclass(frozen=True)
class Insertions:
    prompts: Tensor | None = None
    """(B, L, D), put between the class token and the patches and carried through all blocks."""
    blocks: Mapping[int, BlockInsertions] = field(default_factory=dict)
    after_patches: Function | None = None
    """Applied to the patch projection, before class token and positions are added."""
    after_norm: Function | None = None
    """Applied to the output of the final LayerNorm."""
