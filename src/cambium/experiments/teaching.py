"""Giving a model one stage, whole or as a stream, and scoring each batch before it is learnt."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from cambium import metrics, progress
from cambium.data.augmenting import changes_pixels
from cambium.data.images import ImageSet
from cambium.engine import randomness
from cambium.engine.loading import Batch
from cambium.experiments.board import Board
from cambium.experiments.probing import Prober
from cambium.experiments.results import Online
from cambium.model.streaming import Stream

USUAL_BATCH = 32  # for methods that have no batch size of their own
CURVE_POINTS = 200  # in a stage


class Lesson:
    def __init__(self, prober: Prober, index: int, boundaries: str | None, board: Board) -> None:
        self.prober, self.index, self.boundaries, self.board = prober, index, boundaries, board
        self.model, self.scenario = prober.model, prober.scenario
        self.images = self.scenario.train(index).with_view(self.model.engine.view)
        self._unseen = set(map(id, self.images.sources)) if boundaries else set()
        self._first_phase = ""
        self._right: list[np.ndarray] = []
        self._losses: dict[str, list[Tensor]] = defaultdict(list)

    def give(self) -> Online | None:
        model, engine = self.model, self.model.engine
        own_loop = not self.boundaries or (
            self.boundaries == "given" and "online-scoring" in model.method.offers
        )
        self.prober.start()
        engine.history.clear()

        def look(phase: str, epoch: int, terms: Mapping[str, Tensor]) -> None:
            self.board.add_update(self.index + 1, phase, terms)
            self._first_phase = self._first_phase or phase
            for name, value in terms.items() if self.boundaries else ():
                title = name if phase == self._first_phase else f"{name} ({phase})"
                self._losses[title].append(value)
            if own_loop:
                self.prober.updated(self.index, phase, epoch)

        engine.onlooker = (
            look if self.boundaries or self.prober.every or self.board.writer else None
        )
        engine.preview = self._score if self.boundaries and own_loop else None
        try:
            if own_loop:
                model.learn_stage(self.images)
            else:
                self._stream()
        finally:
            engine.onlooker = engine.preview = None
        if not self.boundaries:
            return None
        right = np.concatenate([np.zeros(0, bool), *self._right])
        losses = {name: _thinned(torch.stack(v).cpu().numpy()) for name, v in self._losses.items()}
        return Online(accuracy=metrics.percent(right), curve=_thinned(100 * right), losses=losses)

    def _stream(self) -> None:
        """The method is told nothing but its batches. A blurred stage is in order already."""
        model, images, engine = self.model, self.images, self.model.engine
        if not len(images):
            return
        size = getattr(model.method.settings, "batch_size", USUAL_BATCH)
        passes, stream = getattr(model.method.settings, "epochs", 1), Stream(engine, images)
        if model.method.feature_head is not None:
            model.method.encode(images)  # frozen features are far quicker in one go
        with progress.bar("Stream", passes * len(images), engine.progress) as advance:
            for epoch in range(passes):
                order = np.arange(len(images))
                if epoch or self.boundaries != "blurred":
                    randomness.generator(engine.seed, "stream", self.index, epoch).shuffle(order)
                rows = np.split(order, range(size, len(order), size))
                for chosen, _ in zip(rows, stream.feed(model, rows, self._score), strict=True):
                    self.prober.updated(self.index, "stream", epoch, settled=True)
                    advance(len(chosen))

    def _score(self, images: ImageSet, batch: Batch | None) -> None:
        """Those of the stage's own images that have not been shown yet, unaugmented."""
        new = [row for row, source in enumerate(images.sources) if id(source) in self._unseen]
        self._unseen.difference_update(map(id, images.sources))
        if not new:
            return
        model, scenario, view = self.model, self.scenario, images.view
        if len(new) < len(images) or (view.augmented and changes_pixels(view)):
            images = images.subset(new).with_view(model.engine.view)
            batch = batch and model.engine.batch(images)
        if model.engine.preview:  # the method has grown for the stage; the model's names have not
            assert batch is not None
            scores = next(iter(model.method.scores_now(batch.pixels).values())).cpu()
        elif model.classes:
            found = model.method.scores_now(batch.pixels) if batch else model.scores(images)
            scores = scenario.arranged(next(iter(found.values())).cpu(), model)
        else:
            scores = torch.empty(len(images), 0)
        stages = metrics.stage_of_classes(scenario.totals)[images.labels]
        best, predicted = scenario.allowed(scores, stages, int(stages.max())).max(1)
        self._right.append((predicted.numpy() == images.labels) & (best.numpy() > -np.inf))


def _thinned(values: np.ndarray) -> list[float]:
    parts = np.array_split(values, min(CURVE_POINTS, len(values))) if len(values) else []
    return [float(part.mean()) for part in parts]
