"""The encoder of a frozen method: which blocks it reads, and how the first stage adapts it."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.data.stage import Stage
from cambium.encoders.image import PRETRAINED, Pretrained, WithPatches
from cambium.engine.core import Engine
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.nets.backbone import Backbone
from cambium.parts.adapters import Adapters, AdapterSettings, ScalesAndShifts
from cambium.parts.head_init import LOGIT_SCALE, first_of_each_class, imprint
from cambium.parts.heads import CosineHead, LinearHead, torch_default
from cambium.parts.lora import LoRA
from cambium.parts.prompts import VisualPrompts
from cambium.settings import Settings

AdaptationKind = Literal[
    "none", "adapter", "ssf", "vpt-shallow", "vpt-deep", "lora", "mlp-lora", "finetune"
]
TuningHead = Literal["cosine", "linear", "means"]

IMAGES_FOR_A_MEAN = 20


class Taps(Settings):
    """The blocks that a head reads. A net that is no plain ViT gives its last features alone."""

    blocks: PositiveInt = 1
    """The features of so many of a ViT's last blocks, side by side."""
    patch_blocks: NonNegativeInt = 0
    """And the mean patch token of each of so many blocks before the last."""

    def encoder(self, backbone: Backbone) -> Pretrained:
        """Return the untouched backbone, read at these blocks."""
        taps, patch_taps = self._taps(backbone)
        return WithPatches(taps, patch_taps=patch_taps) if patch_taps else Pretrained(taps)

    def feature_width(self, backbone: Backbone) -> int:
        """Return the length of that encoder's features."""
        return backbone.width * (1 + sum(map(len, self._taps(backbone))))

    def _taps(self, backbone: Backbone) -> list[tuple[int, ...]]:
        depth = backbone.description.depth or 1
        return [tuple(range(-min(n, depth), -1)) for n in (self.blocks, self.patch_blocks + 1)]


class Tapped(nn.Module):
    """An adapted net that is read as `like` reads the untouched one."""

    def __init__(self, net: nn.Module, like: Pretrained) -> None:
        super().__init__()
        self.net = net
        self.options = {} if like == PRETRAINED else asdict(like)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.net(pixels, **self.options)


class FirstStage(AdapterSettings, Training):
    """The settings of the training that adapts a backbone to the first stage's classes."""

    epochs: NonNegativeInt = 20
    """Passes over the first stage's images."""
    batch_size: PositiveInt = 48
    weight_decay: NonNegativeFloat = 5e-4
    schedule: Literal["constant", "step", "cosine"] = "cosine"
    adaptation: AdaptationKind = "adapter"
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


def build_adaptation(backbone: Backbone, settings: FirstStage) -> nn.Module | None:
    """Return the module from pixels to features that the first stage is to train, if any."""
    builders: dict[AdaptationKind, Callable[[], nn.Module | None]] = {
        "none": lambda: None,
        "adapter": lambda: Adapters.from_settings(backbone, settings),
        "ssf": lambda: ScalesAndShifts(backbone),
        "vpt-shallow": lambda: VisualPrompts(backbone, settings.tokens, False, settings.start),
        "vpt-deep": lambda: VisualPrompts(backbone, settings.tokens, True, settings.start),
        "lora": lambda: LoRA(backbone, ["qkv"], settings.lora_rank),
        "mlp-lora": lambda: LoRA(backbone, ["mlp"], settings.lora_rank),
        "finetune": backbone.trainable_copy,
    }
    return builders[settings.adaptation]()


def train_adaptation(engine: Engine, net: nn.Module, settings: FirstStage, stage: Stage) -> None:
    """Train `net` on a stage's images, under a head that is dropped afterwards."""
    whole = nn.Sequential(net, _tuning_head(engine, settings.tuning_head, stage).to(engine.device))
    crops = {"crop_area": (settings.least_crop, 1)} if settings.least_crop else {}
    Trainer(engine, whole, settings, "adaptation", lr_scales={"1.": settings.head_lr_scale}).fit(
        lambda batch: {"ce": F.cross_entropy(whole(batch.pixels), batch.labels)},
        stage.images.augmented(**crops),
    )


def _tuning_head(engine: Engine, kind: TuningHead, stage: Stage) -> nn.Module:
    width = engine.backbone.width
    if kind == "linear":
        return LinearHead(width, stage.total, torch_default)
    if kind == "cosine":
        return CosineHead(width, stage.total)
    # A random head would bend the features towards itself in the first steps.
    sample = first_of_each_class(stage.images, IMAGES_FOR_A_MEAN)
    head = CosineHead(width, stage.total, LOGIT_SCALE, fixed=True)
    imprint(head, engine.features(sample), sample.labels, old=[])
    return head
