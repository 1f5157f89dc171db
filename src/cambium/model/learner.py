"""A method on an engine, with names for its classes: what a benchmark needs of a model."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cambium import progress
from cambium.data import names
from cambium.data.images import ImageSet
from cambium.data.photo_ids import PhotoKey
from cambium.data.stage import Layout, Plan, Stage
from cambium.engine.core import Engine
from cambium.engine.hardware import is_out_of_memory, return_freed_memory
from cambium.errors import CambiumError, UnsuitableError
from cambium.methods.base import Method, Scores
from cambium.methods.statistical import StatisticalMethod, statistical
from cambium.model.ledger import Ledger
from cambium.model.record import layouts

SCORE_ROWS, FEWEST_ROWS, SCORE_VALUES = 4096, 512, 2**21  # of a block
TRIMMED_BLOCKS = 8  # of the largest scores, between two returns of memory


class Learner:
    """Keeps the method, the class names and the ledger in step."""

    engine: Engine
    method: Method
    plan: Plan | None
    classes: list[str]
    """In the order in which they were learnt."""
    totals: list[int]
    """The number of classes after each stage."""
    ledger: Ledger
    holdout: Ledger
    """The photos that `calibrate` was given, if the method can score them again by features."""

    def __init__(self, kind: type[Method], settings: Mapping[str, Any], engine: Engine) -> None:
        if "vit" in kind.needs and engine.backbone.description.depth is None:
            raise UnsuitableError(f"{kind.name} needs a plain ViT, unlike {engine.backbone.name}.")
        self.engine, self.plan, self.ledger = engine, None, Ledger()
        self.holdout = Ledger()
        self.classes, self.totals = [], []
        self.method = self._new_method(kind, kind.Settings.parse(settings, kind.name))

    @property
    def photos(self) -> dict[str, int]:
        """How many each class was learnt from."""
        counted = isinstance(self.method, StatisticalMethod) and self.method.statistics
        counts = counted.counts if counted else self.ledger.counts(len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def fully_listed(self) -> np.ndarray:
        """True for each class whose photos are all in the ledger."""
        return self.ledger.counts(len(self.classes)) == list(self.photos.values())

    def keys_of(self, images: ImageSet) -> list[PhotoKey]:
        """Returns the hashes by which the ledger knows each photo."""
        return self.engine.screen.keys(images, self.engine.view)

    def settle_decoding(self, images: ImageSet) -> None:
        """Fixes the view's open choices of decoding, if these training images call for them."""
        self.engine.view = self.engine.screen.settled(self.engine.view, images)

    def learn_stage(self, images: ImageSet) -> None:
        """Learns readable images as they are: copies count again, and a failure is not undone."""
        classes = self._extended([images.classes[label] for label in images.present])
        images = images.numbered_as(classes).with_view(self.engine.view)
        stage = Stage(len(self.totals), len(self.classes), len(classes), self.plan, images=images)
        self.method.check(stage)
        self.engine.history.clear()
        try:
            self.grow(Layout(stage.index, stage.known, stage.total, stage.plan))
            with self.engine.seeded("learn"):
                self.method.learn(stage)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            message = f"{self.engine.device} has too little free memory for {self.method.name}."
            raise CambiumError(message) from None
        self.method.eval()
        for name, tensor in self.method.state_dict().items():
            if not _is_finite(tensor):
                raise CambiumError(f"Learning left values in {name} that are not finite.")
        summed = isinstance(self.method, StatisticalMethod)
        features = self.method.encode(images) if summed else torch.empty(len(images), 0)
        keys = self.keys_of(images)
        self.ledger = self.ledger.added(keys, images.labels, features)
        self.drop_from_holdout(keys)
        self.classes, self.totals = classes, [*self.totals, stage.total]

    def scores(self, images: ImageSet, remember: bool = True) -> Scores:
        """The method's named scores, each (images, classes) on the CPU, in `classes`' order."""
        if not self.classes:
            raise CambiumError("The model has not learnt any class yet.")
        engine, images = self.engine, images.with_view(self.engine.view)
        features = {
            name: engine.features(images, encoder, remember)
            for name, encoder in self.method.encoders().items()
        }

        def score(pixels: Tensor | None, rows: slice) -> Scores:
            inputs = {name: values[rows].to(engine.device) for name, values in features.items()}
            return self.method(inputs if pixels is None else inputs | {"pixels": pixels})

        if self.method.reads_pixels:
            return engine.score(score, images)
        with torch.no_grad():
            starts = range(0, len(images), SCORE_ROWS)
            parts = [score(None, slice(start, start + SCORE_ROWS)) for start in starts]
        return {name: torch.cat([part[name].cpu() for part in parts]) for name in parts[0]}

    def scores_in_blocks(
        self, images: ImageSet, remember: bool = True
    ) -> Iterator[tuple[slice, Scores]]:
        """`scores` for consecutive rows: many images of many classes would not fit at once."""
        size = min(SCORE_ROWS, max(FEWEST_ROWS, SCORE_VALUES // max(1, len(self.classes))))
        shown = self.engine.progress and len(images) > size
        with progress.bar("All images", len(images), shown) as advance:
            for start in range(0, len(images), size):
                rows = slice(start, min(start + size, len(images)))
                yield rows, self.scores(images.subset(rows), remember)
                advance(rows.stop - start)
                if size == FEWEST_ROWS and rows.stop % (TRIMMED_BLOCKS * size) == 0:
                    return_freed_memory()

    def labels_of(self, wanted: Sequence[str]) -> np.ndarray:
        """-1 for each name that has no class."""
        known = {names.key(name): label for label, name in enumerate(self.classes)}
        return np.array([known.get(names.key(name), -1) for name in wanted], np.int64)

    def admit(self, wanted: Sequence[str]) -> None:
        """Gives the new ones among these names a class, as a stage without images would."""
        classes = self._extended(list(wanted))
        if len(classes) > len(self.classes):
            self.grow(Layout(len(self.totals), len(self.classes), len(classes), self.plan))
            self.classes, self.totals = classes, [*self.totals, len(classes)]

    def make_room(self, wanted: list[str]) -> Tensor:
        """Gives each of these names a class, without photos if it is new. Returns their labels."""
        classes = self._extended(wanted)
        self.grow(Layout(0, len(self.classes), len(classes)))
        self.classes, self.totals = classes, [len(classes)]
        return torch.from_numpy(self.labels_of(wanted))

    def forget(self, rows: np.ndarray) -> None:
        """Takes these rows of the ledger out of the statistics. Their classes stay."""
        if len(rows):
            statistics = statistical(self.method, "forget a photo").statistics
            statistics.add(self.ledger.features(rows), self.ledger.labels[rows], sign=-1)
            self.ledger = self.ledger.without(rows)

    def drop_from_holdout(self, keys: Sequence[PhotoKey]) -> None:
        if len(self.holdout):
            rows = list(chain.from_iterable(self.holdout.rows_of(keys).values()))
            self.holdout = self.holdout.without(np.array(rows, np.int64))

    def tidy(self, unwanted: tuple[int, ...] = ()) -> list[str]:
        """Drops these classes and any of which nothing is known, and returns their names."""
        if not isinstance(self.method, StatisticalMethod):
            return []
        kept = (self.method.statistics.counts > 0) | self.method.inherited()
        kept[list(unwanted)] = False
        dropped = [self.classes[label] for label in np.flatnonzero(~kept)]
        if dropped:
            self.method.select(kept.nonzero()[:, 0])
            self.ledger = self.ledger.keeping_classes(kept.numpy())
            self.holdout = self.holdout.keeping_classes(kept.numpy())
            self.classes = [self.classes[label] for label in np.flatnonzero(kept)]
        self.totals = [len(self.classes)]  # sums have no stages, and a list of them would grow
        return dropped

    def replay(self, classes: list[str], totals: list[int], state: Mapping[str, Tensor]) -> None:
        """Gives a method that has learnt nothing its saved structure and state."""
        for layout in layouts(totals, self.plan):
            self.grow(layout)
        try:
            self.method.load_state_dict(state)
        except RuntimeError as error:
            raise CambiumError(f"The saved state does not fit the method: {error}") from error
        self.classes, self.totals = classes, totals

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        classes, totals, ledger = self.classes, self.totals, self.ledger
        holdout = self.holdout
        state = {name: t.to("cpu", copy=True) for name, t in self.method.state_dict().items()}
        try:
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the optimiser's memory
            self.method.cpu()
            self.classes, self.totals = [], []  # should restoring fail too, nothing false is left
            self.method = self._new_method(type(self.method), self.method.settings)
            self.replay(classes, totals, state)
            self.ledger, self.holdout = ledger, holdout
            raise

    def _extended(self, wanted: list[str]) -> list[str]:
        classes = {names.key(name): name for name in self.classes}
        for name in wanted:
            classes.setdefault(names.key(name), name)
        names.require_few_enough(len(classes))
        return list(classes.values())

    def _new_method(self, kind: type[Method], settings: Any) -> Method:
        self.engine.stage = 0
        with self.engine.seeded("start"):
            return kind(settings, self.engine).to(self.engine.device).eval()

    def grow(self, layout: Layout) -> None:
        self.engine.stage = layout.index
        with self.engine.seeded("grow"):
            self.method.grow(layout)
        self.method.to(self.engine.device).eval()


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(extreme.isfinite() for extreme in tensor.aminmax())
