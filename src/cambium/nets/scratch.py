"""Nets without pre-training: `scratch:` and an MLP, a ResNet for small images, or a timm name."""

import re
from itertools import pairwise
from typing import Any

from torch import nn

from cambium.data.view import NAMED_VIEWS, View
from cambium.errors import CambiumError
from cambium.nets.locating import Architecture, registered

SCRATCH_PREFIX = "scratch:"
MOST_WEIGHTS = 10**9
MLP_NAME = re.compile(r"mlp((?:-[1-9]\d{0,5}){1,32})((?:\+(?:bn|xavier))*)")
RESNET_NAME = re.compile(r"cifar-resnet(\d{1,4})")
# He et al., 2016, table 1. Other depths are 6n + 2, as in their section 4.2.
FOUR_STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
FORMS = "mlp-400-400 (with +bn or +xavier), cifar-resnet18, cifar-resnet32, or a timm name"


def is_scratch(name: str) -> bool:
    return name.lower().startswith(SCRATCH_PREFIX)


def usual_view(name: str) -> View:
    """Return the preprocessing that such a net is usually trained with."""
    bare = name.lower().removeprefix(SCRATCH_PREFIX)
    if MLP_NAME.fullmatch(bare) or RESNET_NAME.fullmatch(bare):
        return NAMED_VIEWS["mnist" if bare.startswith("mlp") else "cifar"]
    try:
        return registered(bare)[0].view
    except CambiumError as error:
        raise CambiumError(f"{error} After {SCRATCH_PREFIX} comes {FORMS}.") from None


def create_untrained(architecture: Architecture) -> Any:
    """Create a net without a classifier, for its view's size and channels.

    Its weights are drawn from torch's generator.
    """
    name = architecture.name.removeprefix(SCRATCH_PREFIX)
    view = architecture.view
    if match := MLP_NAME.fullmatch(name):
        widths = [view.channels * view.size**2, *map(int, match[1].split("-")[1:])]
        return _mlp(widths, "bn" in match[2], "xavier" in match[2])
    import timm

    if match := RESNET_NAME.fullmatch(name):
        return small_resnet(int(match[1]), view.channels)
    sized: dict[str, Any] = {}
    if registered(name)[1].get("fixed_input_size"):
        sized["img_size"] = view.size
    return timm.create_model(name, num_classes=0, in_chans=view.channels, **sized)


def require_feasible(widths: list[int]) -> None:
    """Refuse an MLP that would not fit in memory."""
    if sum(inputs * outputs for inputs, outputs in pairwise(widths)) > MOST_WEIGHTS:
        raise CambiumError(f"An MLP of widths {widths} exceeds the limit of a billion weights.")


def _mlp(widths: list[int], batch_norm: bool, xavier: bool) -> nn.Module:
    require_feasible(widths)
    model = nn.Sequential(nn.Flatten())
    for inputs, outputs in pairwise(widths):
        layer = nn.Linear(inputs, outputs)
        if xavier:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        model.append(layer)
        if batch_norm:
            model.append(nn.BatchNorm1d(outputs))
        model.append(nn.ReLU())
    return model


def small_resnet(depth: int, channels: int) -> nn.Module:
    """Create timm's ResNet behind a 3x3 stem without stride or pooling."""
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    options: dict[str, Any] = {"num_classes": 0, "zero_init_last": False}
    block: Any = Bottleneck if depth in (50, 101, 152) else BasicBlock
    model: Any
    if depth in FOUR_STAGES:
        width = 64
        model = ResNet(block, FOUR_STAGES[depth], **options)
    elif depth % 6 == 2 and depth > 2:
        width = 16
        model = ResNet(block, (depth // 6,) * 3, channels=(16, 32, 64), **options)
        model.layer1[0] = block(width, width)
        model.layer4 = nn.Identity()
    else:
        raise CambiumError(f"A ResNet has 18, 34, 50, 101, 152 or 6n + 2 layers, not {depth}.")
    model.conv1 = nn.Conv2d(channels, width, 3, padding=1, bias=False)
    model.bn1 = nn.BatchNorm2d(width)
    model.maxpool = nn.Identity()
    model.init_weights(zero_init_last=False)
    return model
