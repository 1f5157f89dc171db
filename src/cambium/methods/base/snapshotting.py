"""What MOS and TUNA share: each stage goes on from the previous adapter, and every one is kept."""

from collections.abc import Iterator
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cambium.data.stage import Layout
from cambium.engine.core import Engine
from cambium.engine.optimising import Schedule
from cambium.methods.base.alignment import AlignedMethod
from cambium.parts.adaptations import Adapters, AdapterShape
from cambium.parts.snapshots import trainable_copy


class SnapshotMethod(AlignedMethod):
    class Settings(AdapterShape, AlignedMethod.Settings):
        bottleneck: PositiveInt = 16
        schedule: Schedule = "cosine"
        align_epochs: NonNegativeInt = 30
        align_lr: PositiveFloat = 0.005

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.snapshots: Any = nn.ModuleList([Adapters.shaped(engine.backbone, settings)])

    @property
    def net(self) -> Adapters:
        return self.snapshots[-1]

    def grow(self, layout: Layout) -> None:
        super().grow(layout)
        if layout.index:
            self.snapshots.append(trainable_copy(self.net.requires_grad_(False)))

    def stacked(self, count: int) -> Iterator[Tensor]:
        """Each parameter in turn, with the first `count` snapshots along a new first axis."""
        columns = zip(*(each.parameters() for each in self.snapshots[:count]), strict=True)
        return (torch.stack(column).detach() for column in columns)
