"""Any timm model as a function from pixels to features."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cambium.errors import UnsuitableError
from cambium.nets import kernels

Readout = Literal["pooled", "class", "patches", "prompts", "class+prompts", "tokens"]
"""What is read from the last layer, and from each tap:

pooled         what the model's own classifier reads
class          the class token
patches        the mean over patches, or over the positions of a feature map
prompts        the mean over inserted prompts; `class+prompts` includes the class token
tokens         every token or position, (B, N, D), before any final normalisation
"""


class Net(nn.Module):
    """Runs timm's own forward: ResNets, ConvNeXts, and transformers that are not plain ViTs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(
        self, pixels: Tensor, *, taps: Sequence[int] = (), readout: Readout = "pooled"
    ) -> Tensor:
        """float32 (B, D). `taps` are earlier stages; their features come first, in depth order."""
        if readout not in ("pooled", "patches", "tokens"):
            raise UnsuitableError(f"The readout {readout!r} needs a ViT backbone.")
        with kernels.autocast(pixels.device):
            if readout == "pooled" and not taps:
                return self.model(pixels).float()
            last, maps = self.model.forward_intermediates(pixels)
            depth = len(maps)
            if readout == "tokens":
                return maps[-1].flatten(2).transpose(1, 2).float()
            features = [maps[tap].float().mean((2, 3)) for tap in in_depth_order(taps, depth)]
            if readout == "patches":
                return torch.cat([*features, maps[-1].float().mean((2, 3))], 1)
            return torch.cat([*features, self.model.forward_head(last).float()], 1)


def in_depth_order(taps: Sequence[int], depth: int) -> list[int]:
    """Taps may count from the end, as Python's indices do."""
    if any(not -depth <= tap < depth for tap in taps):
        raise UnsuitableError(f"The taps {list(taps)} do not fit a backbone of depth {depth}.")
    return sorted({tap % depth for tap in taps})
