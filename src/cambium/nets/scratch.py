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
FOUR_STAGES = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
FOUR_STAGES[152] = (3, 8, 36, 3)
FORMS = "mlp-400-400 (with +bn or +xavier), cifar-resnet18, cifar-resnet32, or a timm name"


def is_scratch(name: str) -> bool:
    return name.lower().startswith(SCRATCH_PREFIX)


def usual_view(name: str) -> View:
    bare = name.lower().removeprefix(SCRATCH_PREFIX)
    if MLP_NAME.fullmatch(bare) or RESNET_NAME.fullmatch(bare):
        return NAMED_VIEWS["mnist" if bare.startswith("mlp") else "cifar"]
    try:
        return registered(bare)[0].view
    except CambiumError as error:
        raise CambiumError(f"{error} After {SCRATCH_PREFIX} comes {FORMS}.") from None


def create_untrained(architecture: Architecture) -> Any:
    """Without a classifier, for the size and channels of its view, drawn from torch's generator."""
    name, view = architecture.name.removeprefix(SCRATCH_PREFIX), architecture.view
    if found := MLP_NAME.fullmatch(name):
        widths = [view.channels * view.size**2, *map(int, found[1].split("-")[1:])]
        return _mlp(widths, "bn" in found[2], "xavier" in found[2])
    import timm

    if found := RESNET_NAME.fullmatch(name):
        return small_resnet(int(found[1]), view.channels)
    sized: dict[str, Any] = (
        {"img_size": view.size} if registered(name)[1].get("fixed_input_size") else {}
    )
    return timm.create_model(name, num_classes=0, in_chans=view.channels, **sized)


def require_feasible(widths: list[int]) -> None:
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
        model.extend([layer, *([nn.BatchNorm1d(outputs)] if batch_norm else []), nn.ReLU()])
    return model


def small_resnet(depth: int, channels: int) -> nn.Module:
    """timm's, behind a 3x3 stem without stride or pooling."""
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    options: dict[str, Any] = {"num_classes": 0, "zero_init_last": False}
    block: Any = Bottleneck if depth in (50, 101, 152) else BasicBlock
    model: Any
    if depth in FOUR_STAGES:
        model, width = ResNet(block, FOUR_STAGES[depth], **options), 64
    elif depth % 6 == 2 and depth > 2:
        model, width = ResNet(block, (depth // 6,) * 3, channels=(16, 32, 64), **options), 16
        model.layer1[0] = block(width, width)
        model.layer4 = nn.Identity()
    else:
        raise CambiumError(f"A ResNet has 18, 34, 50, 101, 152 or 6n + 2 layers, not {depth}.")
    model.conv1 = nn.Conv2d(channels, width, 3, padding=1, bias=False)
    model.bn1 = nn.BatchNorm2d(width)
    model.maxpool = nn.Identity()
    model.init_weights(zero_init_last=False)
    return model
