"""The callbacks by which a benchmark watches training. A method learns nothing from them."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from cambium import metrics
from cambium.data.augmenting import changes_pixels
from cambium.data.images import ImageSet
from cambium.engine.batches import Batch
from cambium.engine.core import Callback
from cambium.errors import needs_extra
from cambium.experiments.evaluation import head_outputs, output_count
from cambium.experiments.results import OnlineScores, Probe, StageResult
from cambium.experiments.scenarios import Scenario
from cambium.methods.base.method import NamedScores, Scores
from cambium.model.model import Model
from cambium.nets import kernels

log = logging.getLogger(__name__)

CURVE_POINTS = 200  # in a stage
LOG_EVERY = 10  # updates; looking at a loss makes the host wait for the device
LOGGED_METRICS = ("top1", "old", "new", "inter_task_confusion")


@runtime_checkable
class HasOnlineScores(Protocol):
    """A method whose `forward` does not hold in the middle of a stage, but that can score then."""

    def scores_now(self, pixels: Tensor) -> Scores:
        """Return named scores for a batch that is on the device, without gradients."""


class OnlineScorer(Callback):
    """Scores each of one stage's images before it is learnt, and keeps every update's losses.

    `whole_stage` says that the method is given the stage at once, rather than as a stream.
    """

    def __init__(
        self, model: Model, scenario: Scenario, images: ImageSet, whole_stage: bool
    ) -> None:
        self.model = model
        self.scenario = scenario
        self.scores_within_stage = whole_stage
        method = model.method
        self._score = (
            method.scores_now if isinstance(method, HasOnlineScores) else method.from_pixels
        )
        self._unseen = set(map(id, images.sources))
        self._hits = [np.zeros(0, bool)]
        self._first_phase = ""
        self._losses: dict[str, list[Tensor]] = defaultdict(list)

    def on_batch_begin(self, batch: Batch) -> None:
        """Score those of the stage's own images that have not been shown yet, unaugmented."""
        images, view = batch.images, batch.images.view
        new = [row for row, source in enumerate(images.sources) if id(source) in self._unseen]
        self._unseen.difference_update(map(id, images.sources))
        if not new:
            return
        if len(new) < len(images) or (view.augmented and changes_pixels(view)):
            engine = self.model.engine
            images = images.subset(new).with_view(engine.view)
            batch = engine.batch(images) if batch.has_pixels else Batch.without_pixels(images)
        stages = metrics.stage_of_classes(self.scenario.totals)[images.labels]
        masked = self.scenario.mask_scores(self._scores(batch), stages, int(stages.max()))
        best, predicted = masked.max(1)
        self._hits.append((predicted.numpy() == images.labels) & (best.numpy() > -np.inf))

    def on_step_end(self, phase: str, epoch: int, values: Mapping[str, Tensor]) -> None:
        self._first_phase = self._first_phase or phase
        for name, value in values.items():
            title = name if phase == self._first_phase else f"{name} ({phase})"
            self._losses[title].append(value)

    def result(self) -> OnlineScores:
        """Return the stage's online accuracy, and the curves of accuracy and losses."""
        hits = np.concatenate(self._hits)
        losses = {name: _thinned(torch.stack(v).cpu().numpy()) for name, v in self._losses.items()}
        return OnlineScores(
            accuracy=metrics.percent(hits), curve=_thinned(100 * hits), losses=losses
        )

    def _scores(self, batch: Batch) -> Tensor:
        model = self.model
        if self.scores_within_stage:  # the method has grown; the model's class names have not
            return self._scores_of_pixels(batch.pixels)
        if not model.classes:
            return torch.empty(len(batch), 0)
        if batch.has_pixels:
            return self.scenario.in_class_order(self._scores_of_pixels(batch.pixels), model)
        return self.scenario.in_class_order(model.scores(batch.images).prediction, model)

    def _scores_of_pixels(self, pixels: Tensor) -> Tensor:
        with torch.no_grad(), kernels.computing_in(self.model.engine.hardware.dtype):
            return NamedScores(self._score(pixels)).prediction.cpu()


def _thinned(values: np.ndarray) -> list[float]:
    """Return at most `CURVE_POINTS` means of consecutive values."""
    parts = np.array_split(values, min(CURVE_POINTS, len(values))) if len(values) else []
    return [float(part.mean()) for part in parts]


class PeriodicEvaluator(Callback):
    """Tests the model after every so many updates of a stage. Without `every` it does nothing."""

    def __init__(self, model: Model, scenario: Scenario, every: int | None) -> None:
        self.model = model
        self.scenario = scenario
        self.every = every
        self.start_stage(0)

    def start_stage(self, index: int) -> None:
        """Begin the count of updates, the list of tests and their time afresh."""
        self.probes: list[Probe] = []
        self.seconds = 0.0
        self._stage = index
        self._updates = 0

    def on_step_end(self, phase: str, epoch: int, values: Mapping[str, Tensor]) -> None:
        self.count_update(phase, epoch, in_stream=False)

    def count_update(self, phase: str, epoch: int, in_stream: bool) -> None:
        """Test if it is time to. Between a stream's batches the model predicts as usual."""
        self._updates += 1
        if not self.every or self._updates % self.every:
            return
        start = time.perf_counter()
        model, scenario = self.model, self.scenario
        if not (in_stream or output_count(model.method)):
            log.warning("%s can be tested only after each stage.", model.method.name)
            self.every = None
            return
        rows = scenario.test_rows(0, self._stage)
        if not len(rows):
            return
        images = scenario.test.subset(rows)
        if in_stream:
            scores = scenario.in_class_order(model.scores(images).prediction, model)
        else:
            scores = head_outputs(model.method, images)[:, : scenario.totals[self._stage]]
        evaluation = scenario.evaluate(scores, rows, self._stage)
        probe = Probe(
            phase=phase,
            epoch=epoch,
            update=self._updates,
            top1=evaluation.top1,
            per_class=evaluation.per_class,
        )
        self.probes.append(probe)
        self.seconds += time.perf_counter() - start


class TensorBoardLogger(Callback):
    """Writes the losses and accuracies of one stage for TensorBoard, as they come."""

    def __init__(self, writer: Any, index: int) -> None:
        self._writer = writer
        self._number = index + 1
        self._updates = 0

    def on_step_end(self, phase: str, epoch: int, values: Mapping[str, Tensor]) -> None:
        if self._updates % LOG_EVERY == 0:
            for name, value in values.items():
                tag = f"{phase} {name}/stage {self._number}"
                self._writer.add_scalar(tag, value.item(), self._updates)
        self._updates += 1

    def log_result(self, stage: StageResult) -> None:
        """Write the accuracies of the test after the stage."""
        scores = {name: getattr(stage, name) for name in LOGGED_METRICS} | stage.other_heads
        for name, value in scores.items():
            if value is not None:
                self._writer.add_scalar(f"test/{name}", value, self._number)


def summary_writer_class() -> Any:
    """Return TensorBoard's writer, or say which extra it needs."""
    with needs_extra("Logging to TensorBoard", "tensorboard"):
        import tensorboard  # noqa: F401
        from torch.utils.tensorboard import SummaryWriter
    return SummaryWriter
