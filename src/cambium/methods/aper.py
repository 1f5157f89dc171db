"""APER, earlier called ADAM: adapt in the first stage, then SimpleCIL on both nets' features.

Zhou, Cai, Ye, Zhan and Liu, "Revisiting Class-Incremental Learning with Pre-Trained Models:
Generalizability and Adaptivity are All You Need", arXiv 2303.07338.
"""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from cambium.heads.nearest_mean import NearestMeanHead
from cambium.methods.base.frozen import AdaptedMethod
from cambium.methods.base.registry import register


class APERSettings(AdaptedMethod.Settings, NearestMeanHead.Settings):
    with_pretrained: bool = True


@register("aper-finetune")
class APERFinetune(AdaptedMethod):
    """Fine-tunes a copy of the whole net in the first stage; then class means."""

    class Settings(APERSettings):
        adaptation: Literal["finetune"] = "finetune"
        epochs: NonNegativeInt = 6
        batch_size: PositiveInt = 128
        weight_decay: NonNegativeFloat = 0.05

    head_class = NearestMeanHead


@register("aper-ssf")
class APERScaleShift(AdaptedMethod):
    """Trains a scale and a shift for every layer in the first stage; then class means."""

    class Settings(APERSettings):
        adaptation: Literal["ssf"] = "ssf"

    head_class = NearestMeanHead
    needs = AdaptedMethod.needs | {"vit"}


@register("aper-vpt-shallow")
class APERShallowPrompts(AdaptedMethod):
    """Trains prompt tokens for the first block in the first stage; then class means."""

    class Settings(APERSettings):
        adaptation: Literal["vpt-shallow"] = "vpt-shallow"

    head_class = NearestMeanHead
    needs = AdaptedMethod.needs | {"vit"}


@register("aper-vpt-deep")
class APERDeepPrompts(AdaptedMethod):
    """Trains prompt tokens for every block in the first stage; then class means."""

    class Settings(APERSettings):
        adaptation: Literal["vpt-deep"] = "vpt-deep"

    head_class = NearestMeanHead
    needs = AdaptedMethod.needs | {"vit"}


@register("aper-adapter")
class APERAdapter(AdaptedMethod):
    """Trains an adapter beside every MLP in the first stage; then class means."""

    class Settings(APERSettings):
        adaptation: Literal["adapter"] = "adapter"

    head_class = NearestMeanHead
    needs = AdaptedMethod.needs | {"vit"}
