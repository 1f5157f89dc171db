"""Tests before and in the middle of a stage. A method learns nothing from them."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from torch import Tensor

from cambium import metrics
from cambium.data.stage import Layout
from cambium.experiments.results import Probe
from cambium.experiments.scenarios import Scenario
from cambium.methods.base import Method
from cambium.metrics import Percent
from cambium.model import Model
from cambium.model.learner import Learner

log = logging.getLogger(__name__)


class Prober:
    def __init__(self, model: Model, scenario: Scenario, every: int | None) -> None:
        self.model, self.scenario, self.every = model, scenario, every
        self.seconds = 0.0  # spent in the middle of the latest stage

    def forward_transfer(self, index: int) -> Percent:
        """Before the stage is learnt: the model's accuracy on it, less the untrained net's."""
        scenario, rows = self.scenario, self.scenario.tested(index, index)
        if not index or not len(rows):
            return None
        if scenario.totals[index] == len(self.model.classes):
            scores = next(iter(self.model.scores(scenario.test.subset(rows)).values()))
        elif self.model.method.output_count >= scenario.totals[index]:
            scores = self._outputs(self.model.method, rows)
        else:
            return None
        untrained: Percent = 100 / scenario.totals[index]  # where nothing exists before learning
        if (
            self.model.method.output_count
            and self._untrained.output_count >= scenario.totals[index]
        ):
            untrained = scenario.evaluate(self._outputs(self._untrained, rows), rows, index).top1
        return metrics.difference(scenario.evaluate(scores, rows, index).top1, untrained)

    @contextmanager
    def watching(self, index: int) -> Iterator[list[Probe]]:
        """Fills the list while the block learns the stage."""
        method, rows = self.model.method, self.scenario.tested(0, index)
        probes: list[Probe] = []
        updates, self.seconds = 0, 0.0

        def look(phase: str, epoch: int) -> None:
            nonlocal updates
            updates += 1
            if self.every and updates % self.every == 0 and method.output_count:
                start = time.perf_counter()
                found = self.scenario.evaluate(self._outputs(method, rows), rows, index)
                facts = {"top1": found.top1, "per_class": found.per_class}
                probes.append(
                    Probe.model_validate(
                        {"phase": phase, "epoch": epoch, "update": updates} | facts
                    )
                )
                self.seconds += time.perf_counter() - start

        method.engine.onlooker = look if self.every and len(rows) else None
        try:
            yield probes
        finally:
            method.engine.onlooker = None
        if self.every and not index and not method.output_count:
            log.warning("%s can be tested only after each stage.", method.name)

    @cached_property
    def _untrained(self) -> Method:
        """The method as it was before its first update: its first weights follow from the seed."""
        model = self.model
        twin = Learner(type(model.method), model.method.settings.model_dump(), model.engine)
        twin.grow(Layout(0, 0, self.scenario.totals[0], model.plan))
        return twin.method

    def _outputs(self, method: Method, rows: np.ndarray) -> Tensor:
        return method.outputs(self.scenario.test.subset(rows).with_view(method.engine.view))
