"""The classifier that learns, forgets, predicts and saves."""

import logging
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import cambium
from cambium import defaults
from cambium.data import names
from cambium.data.images import ImageSet
from cambium.data.objects import read_pair, read_unlabelled
from cambium.data.photo_ids import PhotoKey
from cambium.data.read_options import Purpose, ReadOptions
from cambium.data.reading import read
from cambium.data.splits import Splits
from cambium.data.stage import Plan
from cambium.engine.core import Engine
from cambium.engine.hardware import Precision
from cambium.errors import CambiumError, UnsuitableError, some, suggestion
from cambium.methods import registry
from cambium.methods.base import Method
from cambium.methods.statistical import statistical
from cambium.model import calibration, migrations
from cambium.model.calibration import Calibration
from cambium.model.intake import Intake, resemblances
from cambium.model.learner import Learner
from cambium.model.ledger import Ledger
from cambium.model.options import ModelOptions
from cambium.model.outcomes import Prediction, Removal, Update
from cambium.model.record import Record
from cambium.model.retired import Retired
from cambium.model.streaming import Stream, require_streams
from cambium.store import chunks, versions
from cambium.store.chunks import Chunk

log = logging.getLogger(__name__)

CACHED_FROM = 16  # smaller requests to `predict` bypass the cache: a server would litter it


class Model(Learner):
    """A classifier that can keep learning. Classes are identified by name.

    `method` is a name, `file.py:Class` or a class. `plan` is (stages, classes), for methods that
    must know them in advance. The other options are the fields of `ModelOptions`.
    """

    retired: Retired
    precision: Precision
    """As it was asked for."""
    weights: Sequence[Chunk] | None
    """The backbone's, once they have been saved with the model."""
    ancestors: set[str]
    """The saved versions whose content it holds, and which it may therefore replace."""
    read_options: ReadOptions
    """The choices that its data has been read with. They serve for later data that they fit."""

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
        settings = chosen.settings_for(kind).model_dump()  # before any download
        self._start(kind, settings, chosen.open(kind.preprocess), chosen.precision)
        self.plan = Plan(*plan) if plan else None

    @classmethod
    def on(
        cls, engine: Engine, kind: type[Method], settings: Mapping[str, Any], precision: Precision
    ) -> Self:
        """An empty model on an engine that is already running."""
        model = cls.__new__(cls)
        model._start(kind, settings, engine, precision)
        return model

    def _start(
        self, kind: type[Method], settings: Mapping[str, Any], engine: Engine, precision: Precision
    ) -> None:
        super().__init__(kind, settings, engine)
        self.retired, self.precision, self.weights = Retired(), precision, None
        self.ancestors = set()
        self.read_options = ReadOptions()
        self.calibration = Calibration()

    def __repr__(self) -> str:
        return (
            f"Model({self.method.name}, {self.engine.backbone.name}, {len(self.classes)} classes)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies the model as what `save` would store."""
        from cambium.model.pickling import pickled, unpickled

        return unpickled, (pickled(self),)

    @property
    def calibration(self) -> Calibration:
        """Renewed when it is first needed after a change, of which each makes a new ledger."""
        if self._calibrated_for is not self.ledger:
            self.calibration = calibration.after_change(
                self.method, self.ledger, self.holdout, self._calibration
            )
        return self._calibration

    @calibration.setter
    def calibration(self, value: Calibration) -> None:
        self._calibration, self._calibrated_for = value, self.ledger

    def read(self, data: Any, purpose: Purpose, **read_options: Any) -> Splits:
        """Lists labelled data as this model reads it. The options are those of `ReadOptions`."""
        options = ReadOptions.parse(read_options, "Reading data")
        shown = self.engine.progress
        return read(data, None, options, remembered=self.read_options, purpose=purpose, shown=shown)

    def learn(
        self,
        data: Any,
        labels: Any = None,
        *,
        skip_unreadable: bool = False,
        restore: str | Iterable[str] = (),
        relabel: bool = False,
        **read_options: Any,
    ) -> Update:
        """Learns the photos that are new, or have a new class. A failure changes nothing.

        `data` is a folder, an archive, a table, a frame, a dataset or its name, or images with
        `labels`. Of data with splits, only `train` is learnt. The `read_options`, such as
        `label_column` and `class_level`, are the fields of `ReadOptions`, and are remembered.
        Removed classes and photos, and former names, come back only if named in `restore`.
        Dropping classes by relabelling most of the photos takes `relabel`.
        """
        offered = self.read(data if labels is None else (data, labels), "learn", **read_options)
        (readable,), skipped = self.engine.screen(offered.train, skip=skip_unreadable)
        view, ledger = self.engine.view, self.ledger
        try:
            self.settle_decoding(readable)
            update = self._learn(readable.with_view(self.engine.view), restore, relabel)
        finally:
            if self.ledger is ledger:  # nothing was learnt
                self.engine.view = view
        chosen = {name: value for name, value in read_options.items() if value is not None}
        self.read_options = self.read_options.replace(**chosen)
        return replace(update, skipped=skipped)

    def _learn(self, offered: ImageSet, restore: str | Iterable[str], relabel: bool) -> Update:
        keys = self.keys_of(offered)
        ledger = self._ledger_knowing(offered, keys)
        intake = Intake(offered, keys, self.classes, ledger, self.retired, restore)
        images, known, emptied = intake.images, set(self.classes), []
        if not relabel:
            intake.require_no_wholesale_relabelling(self.photos)
        if intake.moves:
            moves = some([f"{move.old!r} to {move.new!r}" for move in intake.moves])
            statistical(self.method, f"relabel the photos that have moved from {moves}")
        partial = {self.classes[label] for label in np.flatnonzero(~self.fully_listed())}
        if unchecked := [name for name in images.classes if name in partial]:
            intake.notes.append(
                f"Earlier photos of {some(unchecked)} came as statistics only and cannot be "
                "recognised. If any of these are the same, they now count twice."
            )
        if len(images):
            with self.all_or_nothing():
                self.ledger = ledger
                self.forget(intake.moved_rows)
                self.learn_stage(images)
                emptied = self.tidy()
            self.retired = intake.retired
        return Update(
            new_classes=[name for name in self.classes if name not in known],
            added=dict(Counter(images.classes[label] for label in np.sort(images.labels))),
            relabelled=intake.moves,
            already_learnt=intake.known,
            emptied=emptied,
            skipped=[],
            notes=intake.notes,
        )

    def partial_fit(self, images: Any, labels: Any) -> Self:
        """Learns one batch of a stream, in a time and memory that do not grow with the stream.

        It keeps no ledger: a photo that comes again counts again, and cannot be removed.
        """
        require_streams(self.method)
        batch = read_pair(images, labels)
        retired = {*self.retired.removed, *self.retired.renamed}
        for name, label in zip(batch.classes, self.labels_of(batch.classes), strict=True):
            if label < 0 and names.key(name) in retired:
                raise CambiumError(f"{name!r} was removed or renamed. `learn` can restore it.")
        if not self.classes:
            self.settle_decoding(batch)
        with self.engine.features.forgetting():
            deque(Stream(self.engine, batch).feed(self, [np.arange(len(batch))]), maxlen=0)
        self.ledger = self.ledger.streamed(batch)
        return self

    def remove(
        self, classes: str | Iterable[str] = (), *, photos: Any = (), inexact: bool = False
    ) -> Removal:
        """As if these classes, and these photos (given as to `predict`), had never been learnt.

        `inexact` also drops a class whose photos are not all in the ledger, and so leave a trace.
        """
        method = statistical(self.method, "remove a class or a photo")
        wanted = [classes] if isinstance(classes, str) else classes
        labels = sorted(set(map(self._label, wanted)))
        exact = self.fully_listed() & ~method.inherited().numpy()
        chosen = [self.classes[label] for label in labels]
        if not inexact and (traced := [repr(self.classes[c]) for c in labels if not exact[c]]):
            raise UnsuitableError(
                f"{some(traced)} cannot be removed without a trace: the ledger lacks photos that "
                "were imported, or shared as statistics only. To stop predicting such a class, "
                "add --inexact (in Python, inexact=True)."
            )
        asked = read_unlabelled(photos).with_view(self.engine.view)
        keys = self.keys_of(asked)
        ledger = self._ledger_knowing(asked, keys)
        held = ledger.rows_of(keys)
        stored = held.keys() | self.holdout.rows_of(keys).keys()
        pairs = zip(asked.sources, keys, strict=True)
        not_learnt = [source.name for source, key in pairs if key.pixels not in stored]
        if not_learnt and not stored:
            raise CambiumError(
                f"The ledger does not hold {some(not_learnt)}. A photo is known by its pixels, so "
                "give the one that was learnt, and not an edited or recompressed copy."
            )
        gone = np.isin(ledger.labels, labels)
        gone[[row for rows in held.values() for row in rows]] = True
        removed = ledger.removed.union(*ledger.keys_at(np.flatnonzero(gone)))
        with self.all_or_nothing():
            self.ledger = replace(ledger, removed=removed)
            self.forget(np.flatnonzero(gone))
            self.drop_from_holdout(keys)
            dropped = self.tidy(tuple(labels))
        self.retired = self.retired.after_removing(chosen)
        return Removal(dropped, int(gone.sum()), not_learnt)

    def rename(self, old: str, new: str) -> None:
        """Photos that are offered under the old name from now on count as the new."""
        label, new = self._label(old), names.checked(new)
        old, others = self.classes[label], self.classes[:label] + self.classes[label + 1 :]
        if names.key(new) in map(names.key, others):
            raise CambiumError(
                f"There already is a class {new!r}. To join the two, move the photos of "
                f"{old!r} to it and learn them again."
            )
        for note in resemblances(others, [new]):
            log.warning("%s", note)
        self.classes = [*others[:label], new, *others[label:]]
        self.retired = self.retired.after_renaming(old, new)

    def predict(
        self,
        images: Any,
        *,
        top_k: int = 1,
        unknown: float | None = None,
        among: Iterable[str] | None = None,
        skip_unreadable: bool = False,
    ) -> list[Prediction]:
        """One prediction per image: for paths, folders, PIL images, arrays, or lists of them.

        A calibrated model says of each image whether it is unknown, wrongly for 5% of the new
        photos of known classes. `unknown` asks for another such rate, and makes the label of
        those images None. `among` names the only classes that the images can have.
        """
        if top_k < 1:
            raise CambiumError(f"top_k is at least 1, not {top_k}.")
        rate = self.calibration.default_rate if unknown is None else unknown
        least = -np.inf if rate is None else self.calibration.threshold(rate)
        allowed = self._allowed(among)
        found = read_unlabelled(images)
        if skip_unreadable or len(found) >= CACHED_FROM:  # a long job fails before it starts
            (found,), _ = self.engine.screen(found, skip=skip_unreadable, quick=True)
        predictions = []
        for block, scores in self.best_scores(found):
            scores = scores.masked_fill(~allowed, -torch.inf)
            order = scores.topk(min(top_k, int(allowed.sum()))).indices
            shares = self.calibration.probabilities(scores).gather(1, order).tolist()
            columns = (block.sources, order.tolist(), shares, (scores.amax(1) >= least).tolist())
            for source, labels, of_each, known in zip(*columns, strict=True):
                top = [(self.classes[c], share) for c, share in zip(labels, of_each, strict=True)]
                label = top[0][0] if known or unknown is None else None
                is_unknown = None if rate is None else not known
                predictions.append(Prediction(label, top[0][1], top, source.name, is_unknown))
        return predictions

    def best_scores(self, images: ImageSet) -> Iterator[tuple[ImageSet, Tensor]]:
        """The scores that predict, with their images, block by block."""
        for rows, heads in self.scores_in_blocks(images, len(images) >= CACHED_FROM):
            yield images.subset(rows), next(iter(heads.values()))

    def save(
        self,
        folder: str | os.PathLike[str],
        keep: int | None = None,
        *,
        note: str = "saved from Python",
        overwrite: bool = False,
        self_contained: bool = False,
    ) -> int:
        """Adds a version to the folder, whole or not at all, and returns its number.

        The folder keeps the last five versions, or `keep` from now on.
        It does not supersede a version that it has not seen, unless told to `overwrite`.
        With `self_contained`, this version and later ones hold the backbone's weights.
        """
        if keep is not None and keep < 1:
            raise CambiumError(f"A model keeps at least one version, not {keep}.")
        folder, groups = Path(folder), self.groups(self_contained)
        record = self.record().model_dump(mode="json")
        with versions.locked(folder):
            if not overwrite and (found := versions.versions(folder)):
                newest = versions.read_manifest(folder, found[-1])
                if newest.fingerprint not in self.ancestors:
                    raise CambiumError(
                        f"{folder} holds another model, or has changed since this one was loaded. "
                        "Load it again, choose another folder, or replace it with --overwrite "
                        "(in Python, overwrite=True)."
                    )
            version = versions.commit(folder, record, groups, note, keep)
        self.ancestors.add(version.manifest.fingerprint)
        return version.number

    def groups(self, self_contained: bool = False) -> dict[str, Sequence[Chunk]]:
        """Returns the tensors that a saved version holds."""
        backbone = self.engine.backbone
        if self.weights is None and (self_contained or backbone.description.hub_name is None):
            self.weights = chunks.split(backbone.weights())
        groups = {"state": chunks.split(self.method.state_dict()), **self.ledger.groups("ledger")}
        if len(self.holdout):
            groups |= self.holdout.groups("holdout")
        if self.weights is not None:
            groups["backbone"] = self.weights
        return groups

    def record(self) -> Record:
        return Record(
            cambium=cambium.__version__,
            method=self.method.name,
            settings=self.method.settings.model_dump(mode="json"),
            backbone=self.engine.backbone.description,
            view=self.engine.view,
            seed=self.engine.seed,
            precision=self.precision,
            classes=self.classes,
            photos=list(self.photos.values()),
            totals=self.totals,
            plan=self.plan,
            retired=self.retired,
            calibration=self.calibration,
            origins=sorted(self.ledger.origins),
            unlisted=sorted(self.ledger.unlisted),
            read_options=self.read_options,
        )

    def _ledger_knowing(self, images: ImageSet, keys: list[PhotoKey]) -> Ledger:
        """Returns the ledger, with the pixels' hash for any of these that it has as a file only."""
        ledger = self.ledger.identified(keys)
        if retagged := migrations.keys_by_features(self.method, ledger, images, keys):
            ledger = ledger.identified(retagged)
        return ledger

    def _allowed(self, among: Iterable[str] | None) -> Tensor:
        allowed = torch.full((len(self.classes),), among is None)
        if among is not None:
            allowed[list(map(self._label, [among] if isinstance(among, str) else among))] = True
            if not allowed.any():
                raise CambiumError("Name at least one class to predict among.")
        return allowed

    def _label(self, name: str) -> int:
        keys = list(map(names.key, self.classes))
        if names.key(name) not in keys:
            raise CambiumError(f"The model has no class {name!r}.{suggestion(name, self.classes)}")
        return keys.index(names.key(name))
