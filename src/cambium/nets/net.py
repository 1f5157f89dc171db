"""Any timm model as a function from pixels to features."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cambium.errors import UnsuitableError
from cambium.nets import kernels

FEW_IMAGES = 64

Readout = Literal["pooled", "class", "patches", "prompts", "class+prompts", "tokens"]
"""What is read from the last layer, and from each tap:

pooled         what the model's own classifier reads
class          the class token
patches        the mean over patches, or over the positions of a feature map
prompts        the mean over inserted prompts; `class+prompts` includes the class token
tokens         every token or position, (B, N, D), before any final normalisation
"""


class Net(nn.Module):
    """A net that runs timm's own forward: a ResNet, a ConvNeXt, or an unusual transformer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(
        self, pixels: Tensor, *, taps: Sequence[int] = (), readout: Readout = "pooled"
    ) -> Tensor:
        """Compute the features of a batch.

        Args:
            pixels: Normalised images, (B, C, H, W).
            taps: Earlier stages, whose mean features come first, in order of depth.
            readout: What is read from the last stage: "pooled", "patches" or "tokens".

        Returns:
            float32 (B, D), or (B, N, D) for "tokens".

        Example:
            ```python
            features = backbone.net(pixels, taps=[-2])
            ```
        """
        if readout not in ("pooled", "patches", "tokens"):
            raise UnsuitableError(f"The readout {readout!r} needs a ViT backbone.")
        with kernels.autocast(pixels.device):
            if readout == "pooled" and not taps:
                return self.model(pixels).float()
            if not hasattr(self.model, "forward_intermediates"):
                raise UnsuitableError("This net has no taps, and no readout but the pooled one.")
            last, maps = self.model.forward_intermediates(pixels)
            depth = len(maps)
            if readout == "tokens":
                return maps[-1].flatten(2).transpose(1, 2).float()
            features = [maps[tap].float().mean((2, 3)) for tap in in_depth_order(taps, depth)]
            if readout == "patches":
                return torch.cat([*features, maps[-1].float().mean((2, 3))], 1)
            return torch.cat([*features, self.model.forward_head(last).float()], 1)

    @property
    def has_map(self) -> bool:
        """Whether `with_map` works for this net."""
        return hasattr(self.model, "forward_features") and hasattr(self.model, "forward_head")

    def with_map(self, pixels: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
        """Return the features, the last spatial map, and what lays it out as (B, positions, D).

        The features can be differentiated by the map twice, even if the net is frozen.
        """
        with kernels.autocast(pixels.device):
            feature_map = self.model.forward_features(pixels)
            if not feature_map.requires_grad:
                feature_map.requires_grad_()
            features = self.model.forward_head(feature_map).float()
        if feature_map.ndim == 4 and getattr(self.model, "output_fmt", "NCHW") == "NCHW":
            return features, feature_map, lambda maps: maps.flatten(2).transpose(1, 2)
        return features, feature_map, lambda maps: maps.flatten(1, -2)

    def drop_last_relu(self) -> None:
        """Let the features of an MLP or of timm's ResNets take either sign."""
        relus = [name for name, part in self.model.named_modules() if type(part) is nn.ReLU]
        # torchvision's blocks call one ReLU several times.
        if relus and not type(self.model).__module__.startswith("torchvision"):
            self.model.set_submodule(relus[-1], nn.Identity())


class MLP(Net):
    """A net of linear layers, which trains small batches on a CPU in float32."""

    def forward(self, pixels: Tensor, **options: Any) -> Tensor:
        # For a few images, converting the weights takes longer than 16-bit products save.
        few = pixels.shape[0] < FEW_IMAGES and torch.is_grad_enabled() and pixels.is_cpu
        return self.model(pixels) if few and not options else super().forward(pixels, **options)


def in_depth_order(taps: Sequence[int], depth: int) -> list[int]:
    """Sort taps by depth. They may count from the end, as Python's indices do."""
    if any(not -depth <= tap < depth for tap in taps):
        raise UnsuitableError(f"The taps {list(taps)} do not fit a backbone of depth {depth}.")
    return sorted({tap % depth for tap in taps})
