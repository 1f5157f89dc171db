"""Tests before and in the middle of a stage. A method learns nothing from them."""

import logging
import time
from functools import cached_property

import numpy as np
from torch import Tensor

from cambium import metrics
from cambium.data.stage import Layout
from cambium.experiments.results import Probe
from cambium.experiments.scenario import Scenario
from cambium.methods.base import Method
from cambium.metrics import Percent
from cambium.model.model import Model

log = logging.getLogger(__name__)


class Prober:
    def __init__(self, model: Model, scenario: Scenario, every: int | None) -> None:
        self.model, self.scenario, self.every = model, scenario, every
        self.probes: list[Probe] = []
        self.updates, self.seconds = 0, 0.0  # both of the latest stage

    def forward_transfer(self, index: int) -> Percent:
        """Before the stage is learnt: the model's accuracy on it, less the untrained net's."""
        scenario, method, learnt = self.scenario, self.model.method, self.model.classes
        rows, total = scenario.tested(index, index), scenario.totals[index]
        if not index or not len(rows) or learnt != scenario.classes[: len(learnt)]:
            return None
        if total <= len(learnt):
            scores = self._predicted(rows)
        elif total <= method.output_count:
            scores = self._outputs(method, rows)
        else:
            return None
        untrained: Percent = 100 / total  # where nothing exists before learning
        if method.output_count and self._untrained.output_count >= total:
            first = self._outputs(self._untrained, rows)[:, :total]
            untrained = scenario.evaluate(first, rows, index).top1
        return metrics.difference(scenario.evaluate(scores[:, :total], rows, index).top1, untrained)

    def start(self) -> None:
        self.probes, self.updates, self.seconds = [], 0, 0.0

    def updated(self, index: int, phase: str, epoch: int, settled: bool = False) -> None:
        """After each update. `settled` says that the model can predict as it usually does."""
        self.updates += 1
        if not self.every or self.updates % self.every:
            return
        start, method, rows = time.perf_counter(), self.model.method, self.scenario.tested(0, index)
        if not (settled or method.output_count):
            log.warning("%s can be tested only after each stage.", method.name)
            self.every = None
        elif len(rows):
            if settled:
                scores = self.scenario.arranged(self._predicted(rows), self.model)
            else:
                scores = self._outputs(method, rows)[:, : self.scenario.totals[index]]
            found = self.scenario.evaluate(scores, rows, index)
            self.probes.append(
                Probe(
                    phase=phase,
                    epoch=epoch,
                    update=self.updates,
                    top1=found.top1,
                    per_class=found.per_class,
                )
            )
        self.seconds += time.perf_counter() - start

    @cached_property
    def _untrained(self) -> Method:
        """The method as it was before its first update: its first weights follow from the seed."""
        model, stage = self.model, self.model.engine.stage
        twin = model.empty_copy()
        twin.grow(Layout(0, 0, self.scenario.totals[0], model.plan))
        model.engine.stage = stage
        return twin.method

    def _predicted(self, rows: np.ndarray) -> Tensor:
        return next(iter(self.model.scores(self.scenario.test.subset(rows)).values()))

    def _outputs(self, method: Method, rows: np.ndarray) -> Tensor:
        return method.outputs(self.scenario.test.subset(rows).with_view(method.engine.view))
