"""A run's losses and accuracies for TensorBoard, as they come."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from cambium.errors import needs_extra
from cambium.experiments.results import StageResult

EVERY = 10  # updates; looking at a loss makes the host wait for the device
METRICS = ("top1", "old", "new", "inter_task_confusion")


def writer_class() -> Any:
    with needs_extra("Logging to TensorBoard", "tensorboard"):
        import tensorboard  # noqa: F401
        from torch.utils.tensorboard import SummaryWriter
    return SummaryWriter


class Board:
    """Without a folder it does nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.writer: Any = writer_class()(str(folder)) if folder else None
        self._updates = 0

    def add_update(self, stage: int, phase: str, terms: Mapping[str, Tensor]) -> None:
        if self.writer and self._updates % EVERY == 0:
            for name, value in terms.items():
                self.writer.add_scalar(f"{phase} {name}/stage {stage}", value.item(), self._updates)
        self._updates += 1

    def add_stage(self, number: int, stage: StageResult) -> None:
        self._updates = 0
        scores = {name: getattr(stage, name) for name in METRICS} | stage.other_heads
        for name, value in scores.items():
            if self.writer and value is not None:
                self.writer.add_scalar(f"test/{name}", value, number)

    def close(self) -> None:
        if self.writer:
            self.writer.close()
