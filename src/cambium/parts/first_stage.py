"""Adapting a backbone to the first stage's classes, after which it stays frozen."""

from collections.abc import Callable
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.nets.backbone import Backbone
from cambium.parts.adaptations import Adapters, AdapterShape, ScalesAndShifts, VisualPrompts
from cambium.parts.heads import CosineHead, LinearHead, torch_default
from cambium.parts.low_rank import LowRankUpdates

Kind = Literal["none", "adapter", "ssf", "vpt-shallow", "vpt-deep", "lora", "mlp-lora", "finetune"]


class FirstStage(AdapterShape, Training):
    epochs: NonNegativeInt = 20
    """Passes over the first stage's images."""
    batch_size: PositiveInt = 48
    weight_decay: NonNegativeFloat = 5e-4
    schedule: Literal["constant", "step", "cosine"] = "cosine"
    adaptation: Kind = "adapter"
    """What the first stage trains. All but `none` and `finetune` need a ViT."""
    tokens: PositiveInt = 5
    """VPT's prompt tokens in a block."""
    start: Literal["random", "zero"] = "random"
    """How they start. PILOT's start at zero, and so stay equal to each other."""
    lora_rank: PositiveInt = 8
    """Of `lora`, at the attention's projections, and of `mlp-lora`, beside each MLP."""
    tuning_head: Literal["cosine", "linear"] = "cosine"
    """The head that the first stage trains under, and then drops."""
    head_lr_scale: PositiveFloat = 1.0
    """Multiplies that head's learning rate."""


def adaptation(backbone: Backbone, s: FirstStage) -> nn.Module | None:
    """From pixels to features, with the parameters to train. It also takes `taps`."""
    builders: dict[Kind, Callable[[], nn.Module | None]] = {
        "none": lambda: None,
        "adapter": lambda: Adapters.shaped(backbone, s),
        "ssf": lambda: ScalesAndShifts(backbone),
        "vpt-shallow": lambda: VisualPrompts(backbone, s.tokens, False, s.start),
        "vpt-deep": lambda: VisualPrompts(backbone, s.tokens, True, s.start),
        "lora": lambda: LowRankUpdates(backbone, ["qkv"], s.lora_rank),
        "mlp-lora": lambda: LowRankUpdates(backbone, ["mlp"], s.lora_rank),
        "finetune": backbone.trainable_copy,
    }
    return builders[s.adaptation]()


def adapt(engine: Engine, net: nn.Module, settings: FirstStage, stage: Stage) -> None:
    width, linear = engine.backbone.width, settings.tuning_head == "linear"
    head = (
        LinearHead(width, stage.total, torch_default) if linear else CosineHead(width, stage.total)
    )
    whole = nn.Sequential(net, head.to(engine.device))
    Trainer(engine, whole, settings, "adaptation", lr_scales={"1.": settings.head_lr_scale}).fit(
        lambda batch: {"ce": F.cross_entropy(whole(batch.pixels), batch.labels)},
        stage.images.augmented(),
    )


class Tapped(nn.Module):
    """A net as an encoder that reads earlier blocks too."""

    def __init__(self, net: nn.Module, taps: tuple[int, ...]) -> None:
        super().__init__()
        self.net, self.taps = net, taps

    def forward(self, pixels: Tensor) -> Tensor:
        return self.net(pixels, taps=self.taps) if self.taps else self.net(pixels)
