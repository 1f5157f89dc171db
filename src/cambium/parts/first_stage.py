"""Adapting a backbone to the first stage's classes, after which it stays frozen."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.nets.backbone import Backbone
from cambium.parts.adaptations import Adapters, AdapterShape, ScalesAndShifts, VisualPrompts
from cambium.parts.head_init import LOGIT_SCALE, first_of_each_class, imprint
from cambium.parts.heads import CosineHead, LinearHead, torch_default
from cambium.parts.low_rank import LowRankUpdates

Kind = Literal["none", "adapter", "ssf", "vpt-shallow", "vpt-deep", "lora", "mlp-lora", "finetune"]
TuningHead = Literal["cosine", "linear", "means"]

IMAGES_FOR_A_MEAN = 20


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
    tuning_head: TuningHead = "cosine"
    """The head that the first stage trains under, and then drops. `means` starts out right."""
    least_crop: float | None = Field(None, gt=0, le=1)
    """The smallest share of an image that a random crop covers, if not the view's."""
    head_lr_scale: PositiveFloat = 1.0
    """Multiplies that head's learning rate."""


def adaptation(backbone: Backbone, s: FirstStage) -> nn.Module | None:
    """From pixels to features, with the parameters to train."""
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
    whole = nn.Sequential(net, _head(engine, settings.tuning_head, stage).to(engine.device))
    crops = {"crop_area": (settings.least_crop, 1)} if settings.least_crop else {}
    Trainer(engine, whole, settings, "adaptation", lr_scales={"1.": settings.head_lr_scale}).fit(
        lambda batch: {"ce": F.cross_entropy(whole(batch.pixels), batch.labels)},
        stage.images.augmented(**crops),
    )


def _head(engine: Engine, kind: TuningHead, stage: Stage) -> nn.Module:
    """A random head would bend the features towards itself in the first steps."""
    width = engine.backbone.width
    if kind == "linear":
        return LinearHead(width, stage.total, torch_default)
    if kind == "cosine":
        return CosineHead(width, stage.total)
    sample = first_of_each_class(stage.images, IMAGES_FOR_A_MEAN)
    head = CosineHead(width, stage.total, LOGIT_SCALE, fixed=True)
    imprint(head, engine.features(sample), sample.labels, old=[])
    return head
