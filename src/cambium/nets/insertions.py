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
    """What a method inserts into one block of a ViT.

    B is the batch size, or 1 for what all images share. `adapter`, `after` and `beside` must treat
    each token alone, since in the last block they are given only the tokens that are read.

    Args:
        tokens: (B, L, D), which are attended to in this block and then dropped, as in VPT-deep.
        prefix: Keys and values, each (B, L, D), which go before the block's own projected ones.
        adapter: Reads the residual stream after attention. Its output is added beside the MLP's.
        after: Replaces the output y of `norm1`, `qkv`, `proj`, `norm2`, `fc1` or `fc2` by f(y), as
            in scale and shift. At `fc1` that happens before the activation.
        beside: Adds f(x) to the output of `qkv`, `proj`, `fc1` or `fc2`, as low-rank updates do.
        attention: Replaces softmax(q kᵀ / √d) v. All four are (B, heads, tokens, d).
        block: Replaces the whole block.

    Example:
        ```python
        width = backbone.width
        lora = nn.Sequential(nn.Linear(width, 4, bias=False), nn.Linear(4, 3 * width, bias=False))
        first_block = BlockInsertions(beside={"qkv": lora})
        features = backbone.net(pixels, Insertions(blocks={0: first_block}))
        ```
    """

    tokens: Tensor | None = None
    prefix: tuple[Tensor, Tensor] | None = None
    adapter: Function | None = None
    after: Mapping[Site, Function] = field(default_factory=dict)
    beside: Mapping[Projection, Function] = field(default_factory=dict)
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    block: Function | None = None


@dataclass(frozen=True)
class Insertions:
    """What a method inserts into a ViT for one call. The net itself never changes.

    Args:
        prompts: (B, L, D), or (1, L, D) for all images. They go between the class token and the
            patches, and are carried through all blocks.
        blocks: The insertions into single blocks, by their positions from 0.
        after_patches: Changes the projected patches, before class token and positions are added.
        after_norm: Changes the output of the final LayerNorm.

    Example:
        ```python
        prompts = nn.Parameter(torch.zeros(1, 5, backbone.width))
        features = backbone.net(pixels, Insertions(prompts=prompts), readout="prompts")
        ```
    """

    prompts: Tensor | None = None
    blocks: Mapping[int, BlockInsertions] = field(default_factory=dict)
    after_patches: Function | None = None
    after_norm: Function | None = None
