"""The classifier that learns, predicts and saves."""

import os
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

import cambium
from cambium import defaults
from cambium.data import names
from cambium.data.images import ImageSet
from cambium.data.objects import read_unlabelled
from cambium.data.reading import read
from cambium.data.stage import Layout, Plan, Stage
from cambium.engine.core import Engine
from cambium.errors import CambiumError, UnsuitableError
from cambium.methods import registry
from cambium.methods.base import Method, Scores
from cambium.model.options import ModelOptions
from cambium.model.record import Record, layouts
from cambium.store import versions

CACHED_FROM = 16  # smaller requests to `predict` bypass the cache: a server would litter it
SCORE_ROWS = 4096


class Prediction(NamedTuple):
    label: str
    confidence: float
    """The softmax of the method's scores. It is not calibrated."""


class Update(NamedTuple):
    """What a call of `learn` did."""

    new_classes: list[str]
    images: int
    skipped: list[str]
    """A line on each unreadable image that was left out."""


class Model:
    """A classifier that can keep learning. Classes are identified by name.

    `method` is a name, `file.py:Class` or a class. `plan` is (stages, classes), for methods that
    must know them in advance. The other options are the fields of `ModelOptions`.
    """

    engine: Engine
    method: Method
    plan: Plan | None
    classes: list[str]
    """In the order in which they were learnt."""
    totals: list[int]
    """The number of classes after each stage."""

    def __init__(
        self,
        method: str | type[Method] = defaults.METHOD,
        backbone: str | os.PathLike[str] = defaults.BACKBONE,
        *,
        plan: tuple[int, int] | None = None,
        **options: Any,
    ) -> None:
        chosen = ModelOptions.parse({"backbone": os.fspath(backbone), **options}, "A model")
        kind = registry.resolve(method)
        kind.Settings.parse(chosen.settings, kind.name)  # before any download
        self._start(kind, chosen.settings, chosen.open(kind.preprocess), chosen.precision)
        self.plan = Plan(*plan) if plan else None

    @classmethod
    def restore(
        cls, record: Record, state: Mapping[str, Tensor], kind: type[Method], engine: Engine
    ) -> Self:
        model = cls.__new__(cls)
        model._start(kind, record.settings, engine, record.precision)
        model.plan = record.plan
        model._replay(record.classes, record.totals, state)
        return model

    def __repr__(self) -> str:
        return (
            f"Model({self.method.name}, {self.engine.backbone.name}, {len(self.classes)} classes)"
        )

    def learn(self, data: Any, labels: Any = None, *, skip_unreadable: bool = False) -> Update:
        """Learns one stage. If anything fails, the model stays as it was.

        `data` is a folder of class folders, a table of paths and labels, a dataset's name, a
        torch dataset, or images with `labels`. Of data with splits, only `train` is learnt.
        """
        found = read(data if labels is None else (data, labels)).train
        (images,), skipped = self.engine.screen(found, skip=skip_unreadable)
        classes, totals = self.classes, self.totals
        state = {name: t.to("cpu", copy=True) for name, t in self.method.state_dict().items()}
        try:
            self.learn_stage(images)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the optimiser's memory
            self.method.cpu()
            self.classes, self.totals = [], []  # should restoring fail too, nothing false is left
            self.method = self._new_method(type(self.method), self.method.settings)
            self._replay(classes, totals, state)
            raise
        return Update(self.classes[len(classes) :], len(images), skipped)

    def learn_stage(self, images: ImageSet) -> None:
        """`learn` for images known to be readable, without the copy that undoes a failure."""
        known = set(map(names.key, self.classes))
        present = (images.classes[label] for label in images.present)
        classes = self.classes + [name for name in present if names.key(name) not in known]
        stage = Stage(
            len(self.totals),
            len(self.classes),
            len(classes),
            self.plan,
            images=images.numbered_as(classes).with_view(self.engine.view),
        )
        self.method.check(stage)
        self.engine.history.clear()
        try:
            self._grow(Layout(stage.index, stage.known, stage.total, stage.plan))
            with self.engine.seeded("learn"):
                self.method.learn(stage)
        except torch.OutOfMemoryError:
            message = f"{self.engine.device} has too little free memory for {self.method.name}."
            raise CambiumError(message) from None
        self.method.eval()
        for name, tensor in self.method.state_dict().items():
            if tensor.is_floating_point() and not tensor.isfinite().all():
                raise CambiumError(f"Learning left values in {name} that are not finite.")
        self.classes, self.totals = classes, [*self.totals, stage.total]

    def predict(self, images: Any) -> list[Prediction]:
        """One prediction per image: for paths, folders, PIL images, arrays, or lists of them."""
        found = read_unlabelled(images)
        if not len(found):
            return []
        scores = next(iter(self.scores(found, remember=len(found) >= CACHED_FROM).values()))
        pairs = zip(scores.argmax(1).tolist(), scores.softmax(1).amax(1).tolist(), strict=True)
        return [Prediction(self.classes[label], confidence) for label, confidence in pairs]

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

    def save(self, folder: str | os.PathLike[str], keep: int = versions.KEPT_VERSIONS) -> int:
        """Adds a version to the folder, whole or not at all, and returns its number."""
        backbone = self.engine.backbone
        record = Record(
            cambium=cambium.__version__,
            method=self.method.name,
            settings=self.method.settings.model_dump(mode="json"),
            backbone=backbone.description,
            view=self.engine.view,
            seed=self.engine.seed,
            precision=self._precision,
            classes=self.classes,
            totals=self.totals,
            plan=self.plan,
        )
        groups: dict[str, Mapping[str, Tensor]] = {"state": self.method.state_dict()}
        if backbone.description.hub_name is None:
            groups["backbone"] = backbone.weights()
        return versions.commit(Path(folder), record.model_dump(mode="json"), groups, max(1, keep))

    def _start(
        self, kind: type[Method], settings: Mapping[str, Any], engine: Engine, precision: Any
    ) -> None:
        if "vit" in kind.needs and engine.backbone.description.depth is None:
            raise UnsuitableError(f"{kind.name} needs a plain ViT, unlike {engine.backbone.name}.")
        self.engine, self._precision = engine, precision
        self.classes, self.totals = [], []
        self.method = self._new_method(kind, kind.Settings.parse(settings, kind.name))

    def _new_method(self, kind: type[Method], settings: Any) -> Method:
        self.engine.stage = 0
        with self.engine.seeded("start"):
            return kind(settings, self.engine).to(self.engine.device).eval()

    def _grow(self, layout: Layout) -> None:
        self.engine.stage = layout.index
        with self.engine.seeded("grow"):
            self.method.grow(layout)
        self.method.to(self.engine.device).eval()

    def _replay(self, classes: list[str], totals: list[int], state: Mapping[str, Tensor]) -> None:
        for layout in layouts(totals, self.plan):
            self._grow(layout)
        try:
            self.method.load_state_dict(state)
        except RuntimeError as error:
            raise CambiumError(f"The saved state does not fit the method: {error}") from error
        self.classes, self.totals = classes, totals
