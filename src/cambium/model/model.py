"""The classifier that learns, forgets, predicts and saves."""

import copy
import logging
import os
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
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
from cambium.data.stage import Layout, Plan, Stage
from cambium.data.transfers import to_device
from cambium.data.view import View
from cambium.defaults import Precision
from cambium.engine.batches import Batch
from cambium.engine.core import Callback, Engine, Loader
from cambium.engine.hardware import is_out_of_memory
from cambium.errors import CambiumError, UnsuitableError, some
from cambium.heads.base import Mergeable, Removable
from cambium.methods.base import registry
from cambium.methods.base.method import Method, NamedScores, StreamMethod
from cambium.model import migrations
from cambium.model.calibration import Calibration
from cambium.model.cross_validation import recalibrated
from cambium.model.ledger import Ledger
from cambium.model.options import ModelOptions
from cambium.model.predictor import Prediction, Predictor, labels_named
from cambium.model.record import Record, Retired
from cambium.model.update_plan import Removal, Update, UpdatePlan, resemblances
from cambium.settings import Settings
from cambium.store import versions
from cambium.tensors import TensorChunk, join_chunks, split_into_chunks

log = logging.getLogger(__name__)

MOST_CALIBRATION_PHOTOS = 4000  # that are stored, since every later change scores them again

Groups = Mapping[str, Sequence[TensorChunk]]
"""The tensors of a saved version, by what they belong to."""


class Model:
    """A classifier that can keep learning. Classes are identified by name.

    Args:
        method: A method's name, `file.py:Class` or a class.
        backbone: A timm name, `hf-hub:owner/repository`, a folder or file, or `scratch:NET`.
        plan: The numbers of stages and classes, for a method that must know them in advance.
        **options: The other fields of `ModelOptions`, such as `image_size` and `settings`.

    Example:
        ```python
        model = cambium.Model()
        model.learn("photos/pets")
        model.learn("photos/big-cats")
        print(model.predict("zoo.jpg"))
        ```
    """

    method: Method
    plan: Plan | None
    precision: Precision
    """As it was asked for, so that `auto` adapts to the machine that loads the model."""
    classes: list[str]
    """The names, in the order in which they were learnt."""
    totals: list[int]
    """The number of classes after each stage."""
    ledger: Ledger
    """The photos that it has learnt, apart from those that came as a stream or as statistics."""
    holdout: Ledger
    """The photos that it was calibrated on, if its head can score them again."""
    retired: Retired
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
        method_class = registry.resolve(method)
        settings = chosen.settings_for(method_class).model_dump()  # checked before any download
        engine = chosen.open(method_class.preprocess)
        self._initialise(engine, method_class, settings, chosen.precision)
        self.plan = Plan(*plan) if plan else None

    @classmethod
    def from_engine(
        cls,
        engine: Engine,
        method_class: type[Method],
        settings: Mapping[str, Any],
        precision: Precision,
    ) -> Self:
        """Create an empty model on an engine that is already running."""
        model = cls.__new__(cls)
        model._initialise(engine, method_class, settings, precision)
        return model

    def empty_copy(self) -> Self:
        """Create a model of the same kind that has learnt nothing, on the same engine."""
        settings = self.method.settings.model_dump()
        model = self.from_engine(self.engine, type(self.method), settings, self.precision)
        model.plan = self.plan
        return model

    def _initialise(
        self,
        engine: Engine,
        method_class: type[Method],
        settings: Mapping[str, Any],
        precision: Precision,
    ) -> None:
        name = method_class.name
        if "vit" in method_class.needs and engine.backbone.description.depth is None:
            raise UnsuitableError(f"{name} needs a plain ViT, unlike {engine.backbone.name}.")
        self.method = _new_method(method_class, method_class.Settings.parse(settings, name), engine)
        self.plan = None
        self.precision = precision
        self.classes = []
        self.totals = []
        self.ledger = Ledger()
        self.holdout = Ledger()
        self.retired = Retired()
        self.read_options = ReadOptions()
        self.calibration = Calibration()
        self._counts = np.zeros(0, np.int64)  # of each class's photos, listed or not
        self._backbone_chunks: Sequence[TensorChunk] | None = None  # once they are saved with it
        self._ancestors: set[str] = set()  # the saved versions that it holds, and may replace

    def __repr__(self) -> str:
        backbone = self.engine.backbone.name
        return f"Model({self.method.name}, {backbone}, {len(self.classes)} classes)"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy the model as what `save` would store."""
        from cambium.model.io import pickled

        return pickled(self, self._ancestors)

    @property
    def engine(self) -> Engine:
        """The engine that the method holds: that of the latest stage."""
        return self.method.engine

    @property
    def photos(self) -> dict[str, int]:
        """The number of photos that each class was learnt from."""
        return dict(zip(self.classes, self._counts.tolist(), strict=True))

    @property
    def calibration(self) -> Calibration:
        """What turns scores into confidences. It is renewed when first needed after a change."""
        if self._calibrated_for is not self.ledger:  # each change makes a new ledger
            self.calibration = recalibrated(self, self._calibration)
        return self._calibration

    @calibration.setter
    def calibration(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._calibrated_for = self.ledger

    @property
    def is_self_contained(self) -> bool:
        """Whether its saved versions hold the backbone's weights."""
        return self._backbone_chunks is not None

    # Learning and forgetting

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
        """Learn the photos that are new, or have a new class. A failure changes nothing.

        Args:
            data: A folder, an archive, a table, a frame, a dataset or its name; or images, if
                `labels` is given. Of data with splits, only the training split is learnt.
            labels: One class for each image.
            skip_unreadable: Leave out images that cannot be read, instead of failing.
            restore: Classes of the data to take up although they, or their photos, were removed,
                or although they were renamed.
            relabel: Allow dropping classes by relabelling most of the model's photos.
            **read_options: Fields of `ReadOptions`, such as `label_column`. They are remembered.

        Returns:
            What was added, relabelled and left out.

        Example:
            ```python
            update = model.learn("products.csv", label_column="brand")
            print(update.new_classes)
            ```
        """
        offered = self.read(data if labels is None else (data, labels), "learn", **read_options)
        (readable,), skipped = self.engine.validator.check(offered.train, skip=skip_unreadable)
        view, ledger = self.engine.view, self.ledger
        try:
            self.settle_decoding(readable)
            update = self._update(readable.with_view(self.engine.view), restore, relabel)
        finally:
            if self.ledger is ledger:  # nothing was learnt
                self._change_engine(view=view)
        self.remember_reading(**read_options)
        return replace(update, skipped=skipped)

    def partial_fit(self, images: Any, labels: Any) -> Self:
        """Learn one batch of a stream, in a time and memory that do not grow with the stream.

        The photos stay out of the ledger: one that comes again counts again, and none can be
        removed.

        Args:
            images: An array, a tensor, or a list of paths, PIL images or arrays.
            labels: One class for each image. New classes may appear at any time.

        Returns:
            The model itself.

        Example:
            ```python
            for images, labels in stream:
                model.partial_fit(images, labels)
            ```
        """
        self.method.require_streams()
        offered = read_pair(images, labels)
        retired = {*self.retired.removed, *self.retired.renamed}
        for name, label in zip(offered.classes, self.labels_of(offered.classes), strict=True):
            if label < 0 and names.key(name) in retired:
                raise CambiumError(f"{name!r} was removed or renamed. `learn` can restore it.")
        if not self.classes:
            self.settle_decoding(offered)
        offered = offered.with_view(self.engine.view)
        takes_pixels = isinstance(self.method, StreamMethod)
        batch = self.engine.batch(offered) if takes_pixels else Batch.without_pixels(offered)
        with self.engine.features.forgetting():
            self._learn_batch(batch)
        return self

    def remove(
        self, classes: str | Iterable[str] = (), *, photos: Any = (), inexact: bool = False
    ) -> Removal:
        """Forget classes or single photos, as if they had never been learnt.

        Args:
            classes: The names of the classes.
            photos: Photos, given as to `predict`.
            inexact: Also drop a class whose photos are not all in the ledger, and so leave a trace.

        Returns:
            The classes and the number of photos that are gone.

        Example:
            ```python
            model.remove("cola", photos=["blurred.jpg"])
            ```
        """
        self._removable_head("remove a class or a photo")
        labels = sorted(set(labels_named(classes, self.classes)))
        is_exact = self.fully_listed()
        is_exact[self.imported_classes()] = False
        if not inexact and (traced := [repr(self.classes[c]) for c in labels if not is_exact[c]]):
            raise UnsuitableError(
                f"{some(traced)} cannot be removed without a trace: the ledger lacks photos that "
                "were imported, or shared as statistics only. To stop predicting such a class, "
                "add --inexact (in Python, inexact=True)."
            )
        asked = read_unlabelled(photos).with_view(self.engine.view)
        keys = self.keys_of(asked)
        ledger = migrations.ledger_knowing(self.method, self.ledger, asked, keys)
        rows = ledger.rows_of(keys)
        stored = rows.keys() | self.holdout.rows_of(keys).keys()
        pairs = zip(asked.sources, keys, strict=True)
        not_learnt = [source.name for source, key in pairs if key.pixels not in stored]
        if not_learnt and not stored:
            raise CambiumError(
                f"The ledger does not hold {some(not_learnt)}. A photo is known by its pixels, so "
                "give the one that was learnt, and not an edited or recompressed copy."
            )
        is_gone = np.isin(ledger.labels, labels)
        is_gone[[row for copies in rows.values() for row in copies]] = True
        gone = np.flatnonzero(is_gone)
        retired = self.retired.after_removing([self.classes[label] for label in labels])
        with self._transaction():
            self.ledger = replace(ledger, removed=ledger.removed.union(*ledger.keys_at(gone)))
            self.holdout = self.holdout.without_photos(keys)
            self._forget(gone)
            dropped = self._drop_empty_classes(also=labels)
        self.retired = retired
        return Removal(dropped, len(gone), not_learnt)

    def rename(self, old: str, new: str) -> None:
        """Rename a class. Photos that are offered under the old name count as the new from now on.

        Args:
            old: The class.
            new: Its new name, which no other class may have.

        Example:
            ```python
            model.rename("apples", "apple-gala")
            ```
        """
        (label,) = labels_named(old, self.classes)
        old, new = self.classes[label], names.checked(new)
        others = self.classes[:label] + self.classes[label + 1 :]
        if names.key(new) in map(names.key, others):
            raise CambiumError(
                f"There already is a class {new!r}. To join the two, move the photos of "
                f"{old!r} to it and learn them again."
            )
        for note in resemblances(others, [new]):
            log.warning("%s", note)
        self.classes = [*others[:label], new, *others[label:]]
        self.retired = self.retired.after_renaming(old, new)

    # Predicting

    def predict(
        self,
        images: Any,
        *,
        top_k: int = 1,
        unknown: float | None = None,
        among: Iterable[str] | None = None,
        skip_unreadable: bool = False,
    ) -> list[Prediction]:
        """Name the class of each image.

        A calibrated model also says whether an image is unlike every class, wrongly for 5% of the
        new photos of known classes.

        Args:
            images: A path, a folder, an open file, a PIL image, an array, or a list of these.
            top_k: The number of classes to list in each prediction's `top`.
            unknown: Another such false-rejection rate. Unknown images then get no label.
            among: The only classes that the images can have.
            skip_unreadable: Leave out images that cannot be read, instead of failing.

        Returns:
            One prediction for each image.

        Example:
            ```python
            (answer,) = model.predict("till.jpg", unknown=0.05)
            print(answer.label, answer.confidence)
            ```
        """
        predictor = replace(self.scorer, calibration=self.calibration)
        return predictor.predict(
            images, top_k=top_k, unknown=unknown, among=among, skip_unreadable=skip_unreadable
        )

    def predictor(self) -> Predictor:
        """Return a snapshot that predicts as the model does now, while the model goes on learning.

        Example:
            ```python
            predictor = model.predictor()
            print(predictor.predict("till.jpg"))
            ```
        """
        return replace(self.scorer, method=copy.deepcopy(self.method), calibration=self.calibration)

    @property
    def scorer(self) -> Predictor:
        """An uncalibrated predictor on the method itself, which holds until the next change."""
        return Predictor(self.method, self.engine.view, tuple(self.classes))

    def scores(self, images: ImageSet, remember: bool = True) -> NamedScores:
        """Return the method's named scores, as `Predictor.scores` does."""
        return self.scorer.scores(images, remember)

    def calibrate_on(self, images: ImageSet, labels: np.ndarray) -> None:
        """Fit the calibration to held-out photos, and keep their features if a head scores them."""
        images = images.with_view(self.engine.view)
        scores = torch.cat([block for _, block in self.scorer.main_scores(images)])
        if self.method.feature_head is not None:
            holdout = Ledger().added(self.keys_of(images), labels, self.method.encode(images))
            self.holdout = holdout.without(np.argsort(holdout.ranks)[MOST_CALIBRATION_PHOTOS:])
        self.calibration = Calibration.fit("holdout", scores, labels, scores.amax(1))

    # Saving, restoring and merging

    def save(
        self,
        folder: str | os.PathLike[str],
        keep: int | None = None,
        *,
        note: str = "saved from Python",
        overwrite: bool = False,
        self_contained: bool = False,
    ) -> int:
        """Add a version to the folder, whole or not at all.

        Args:
            folder: A new folder, or the one that the model was loaded from.
            keep: The number of versions that the folder keeps from now on; at first five.
            note: What has changed, for the history.
            overwrite: Supersede a version that this model has not seen.
            self_contained: Store the backbone's weights in this version and in later ones.

        Returns:
            The version's number.

        Example:
            ```python
            model.save("animals", note="added the big cats")
            ```
        """
        if keep is not None and keep < 1:
            raise CambiumError(f"A model keeps at least one version, not {keep}.")
        folder = Path(folder)
        groups = self.groups(self_contained)
        record = self.record().model_dump(mode="json")
        with versions.locked(folder):
            if not overwrite and (numbers := versions.versions(folder)):
                newest = versions.read_manifest(folder, numbers[-1])
                if newest.fingerprint not in self._ancestors:
                    raise CambiumError(
                        f"{folder} holds another model, or has changed since this one was loaded. "
                        "Load it again, choose another folder, or replace it with --overwrite "
                        "(in Python, overwrite=True)."
                    )
            version = versions.commit(folder, record, groups, note, keep)
        self._ancestors.add(version.manifest.fingerprint)
        return version.number

    def record(self) -> Record:
        """Return what a saved version says about the model, beside its tensors."""
        return Record(
            cambium=cambium.__version__,
            method=self.method.name,
            settings=self.method.settings.model_dump(mode="json"),
            backbone=self.engine.backbone.description,
            view=self.engine.view,
            seed=self.engine.seed,
            precision=self.precision,
            classes=self.classes,
            photos=self._counts.tolist(),
            totals=self.totals,
            plan=self.plan,
            retired=self.retired,
            calibration=self.calibration,
            origins=sorted(self.ledger.origins),
            unlisted=sorted(self.ledger.unlisted),
            read_options=self.read_options,
        )

    def groups(self, self_contained: bool = False) -> Groups:
        """Return the tensors that a saved version holds."""
        backbone = self.engine.backbone
        if not self.is_self_contained and (self_contained or not backbone.description.hub_name):
            self._backbone_chunks = split_into_chunks(backbone.weights())
        groups = {
            "state": split_into_chunks(self.method.state_dict()),
            **self.ledger.groups("ledger"),
        }
        if len(self.holdout):
            groups |= self.holdout.groups("holdout")
        if self._backbone_chunks is not None:
            groups["backbone"] = self._backbone_chunks
        return groups

    @classmethod
    def restore(
        cls,
        record: Record,
        groups: Groups,
        method_class: type[Method],
        engine: Engine,
        ancestors: Iterable[str] = (),
        format: int = versions.FORMAT,
    ) -> Self:
        """Rebuild the model that gave this record and these tensors, with or without its ledger.

        `ancestors` are the fingerprints of the saved versions that it may replace.
        """
        settings = migrations.current_settings(record.settings, format, method_class)
        model = cls.from_engine(engine, method_class, settings, record.precision)
        model.plan = record.plan
        state = migrations.current_state(join_chunks(groups["state"]), format, model.method)
        model._load_method(record.totals, state)
        model.classes = record.classes
        model.totals = record.totals
        model.retired = record.retired
        model.read_options = record.read_options
        model._counts = np.array(record.photos, np.int64)
        model._backbone_chunks = groups.get("backbone")
        model._ancestors = set(ancestors)
        if "ledger" in groups:
            origins, unlisted = frozenset(record.origins), frozenset(record.unlisted)
            ledger = Ledger.from_groups(groups, "ledger", len(record.classes))
            model.ledger = replace(ledger, origins=origins, unlisted=unlisted)
        else:
            model.ledger = Ledger(unlisted=frozenset(record.origins + record.unlisted))
        if "holdout" in groups:
            model.holdout = Ledger.from_groups(groups, "holdout", len(record.classes))
        if not model.ledger.unlisted and not model.fully_listed().all():
            raise ValueError("its photos do not add up")
        model.calibration = record.calibration
        return model

    @classmethod
    def merged(cls, parts: Sequence["Model"], class_names: Sequence[list[str]]) -> "Model":
        """Create the model that has learnt all that these models of one kind have.

        `class_names` gives, for each part, the names that its classes are merged under.
        """
        first = parts[0]
        view = reduce(View.completed_by, (part.engine.view for part in parts))
        engine = replace(first.engine, view=view)
        settings = first.method.settings.model_dump()
        model = cls.from_engine(engine, type(first.method), settings, first.precision)
        model.retired = Retired.joined([part.retired for part in parts])
        model.read_options = first.read_options
        # This calibration stays only if too few photos are listed to cross-validate.
        model.calibration = Calibration.pooled([part.calibration for part in parts])
        for part, names_here in zip(parts, class_names, strict=True):
            model.add_classes(names_here)
            labels = model.labels_of(names_here)
            model.mergeable_head().merge(part.mergeable_head(), torch.from_numpy(labels))
            np.add.at(model._counts, labels, part._counts)
            model.ledger = model.ledger.merged_with(part.ledger, labels)
            model.holdout = model.holdout.merged_with(part.holdout, labels)
            model._ancestors |= part._ancestors
            model._backbone_chunks = model._backbone_chunks or part._backbone_chunks
        keys = model.ledger.keys_at()
        model.ledger = model.ledger.identified(keys)
        model.holdout = model.holdout.without_copies().without_photos(keys)
        model._forget(model.ledger.surplus_rows(model.classes))
        model._drop_empty_classes()
        if not any(part.calibration.outdated for part in parts):  # theirs hold for this one too
            model.calibration = model.calibration.model_copy(update={"outdated": False})
        return model

    def drop_private_details(self) -> None:
        """Forget what a share does not tell: former names, and the calibration photos."""
        self.retired = Retired()
        self.holdout = Ledger()

    def mergeable_head(self) -> Mergeable:
        """Return the head, or raise `UnsuitableError` if such models cannot be merged."""
        head = self.method.head_that_is(Mergeable)
        if head is None:
            raise self._cannot("be merged")
        return head

    # The steps that benchmarks and the service also take

    def read(self, data: Any, purpose: Purpose, **read_options: Any) -> Splits:
        """List labelled data as this model reads it. The options are those of `ReadOptions`."""
        options = ReadOptions.parse(read_options, "Reading data")
        return read(
            data,
            None,
            options,
            remembered=self.read_options,
            purpose=purpose,
            shown=self.engine.progress,
            known_classes=self.classes,
        )

    def remember_reading(self, **read_options: Any) -> None:
        """Keep those fields of `ReadOptions` that are not None, for later data."""
        chosen = {name: value for name, value in read_options.items() if value is not None}
        self.read_options = self.read_options.replace(**chosen)

    def settle_decoding(self, images: ImageSet) -> None:
        """Fix the view's open choices of decoding, if these training images call for them."""
        self._change_engine(view=self.engine.validator.settled(self.engine.view, images))

    def keys_of(self, images: ImageSet) -> list[PhotoKey]:
        """Return the hashes by which the ledger knows each photo."""
        return self.engine.validator.keys(images, self.engine.view)

    def labels_of(self, class_names: Sequence[str]) -> np.ndarray:
        """Return the label of each name, and -1 for one that has no class."""
        labels = {names.key(name): label for label, name in enumerate(self.classes)}
        return np.array([labels.get(names.key(name), -1) for name in class_names], np.int64)

    def fully_listed(self) -> np.ndarray:
        """Return a mask of the classes whose photos are all in the ledger."""
        return self.ledger.counts(len(self.classes)) == self._counts

    def imported_classes(self) -> list[int]:
        """Return the labels of the classes that came with an imported classifier."""
        head = self.method.feature_head
        return [] if head is None else head.imported_classes()

    @property
    def can_remove(self) -> bool:
        """Whether its head can forget, and its ledger has the features to subtract."""
        has_features = self.ledger.has_features or not len(self.ledger)
        return has_features and self.method.head_that_is(Removable) is not None

    def add_classes(self, class_names: Sequence[str]) -> None:
        """Give the new ones among these names a class, as a stage without images would."""
        classes = self._classes_with(class_names)
        if len(classes) > len(self.classes):
            self.grow(Layout(len(self.totals), len(self.classes), len(classes), self.plan))
            self._begin_stage(classes)

    def learn_stage(self, images: ImageSet, callbacks: Sequence[Callback] = ()) -> None:
        """Learn readable images as they are: copies count again, and a failure is not undone."""
        classes = self._classes_with([images.classes[label] for label in images.present])
        images = images.numbered_as(classes).with_view(self.engine.view)
        stage = Stage(len(self.totals), len(self.classes), len(classes), self.plan, images=images)
        try:
            with self._watched_by(callbacks):
                self.method.check(stage)
                self.engine.history.clear()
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
        features = self.method.encode(images) if self.can_remove else torch.empty(len(images), 0)
        keys = self.keys_of(images)
        self.ledger = self.ledger.added(keys, images.labels, features)
        self.holdout = self.holdout.without_photos(keys)
        self._begin_stage(classes)
        self._count(images.labels)

    def stream_loader(self, images: ImageSet) -> Loader:
        """Return the loader for `learn_stream`. It decodes only for a method that takes pixels."""
        images = images.with_view(self.engine.view)
        if isinstance(self.method, StreamMethod):
            return self.engine.loader(images)
        return lambda rows, *keys: (Batch.without_pixels(images.subset(each)) for each in rows)

    def learn_stream(
        self,
        load: Loader,
        epochs: Sequence[Sequence[np.ndarray]],
        callbacks: Sequence[Callback] = (),
    ) -> Iterator[int]:
        """Learn a batch for each array of rows of each epoch, and yield the epoch after each.

        The method is told nothing of where a stage ends, and the images stay out of the ledger.
        """
        total = sum(len(rows) for epoch in epochs for rows in epoch)
        with self._watched_by(callbacks):
            for epoch, _, batch in self.engine.stream(load, epochs, "stream", total):
                self._learn_batch(batch)
                yield epoch

    def grow(self, layout: Layout) -> None:
        """Have the method build its structure for a stage."""
        self._change_engine(stage=layout.index)
        with self.engine.seeded("grow"):
            self.method.grow(layout)
        self.method.to(self.engine.device).eval()

    # Internals

    def _learn_batch(self, batch: Batch) -> None:
        """Learn one batch of a stream. A class joins the model with its first image."""
        images = batch.images
        method, head = self.method, self.method.feature_head
        # Whatever cannot be read fails here, before a class is added.
        features = None if head is None else method.encode(images)
        known = len(self.classes)
        labels = self.labels_of(images.classes)[images.labels]
        if (labels < 0).any():
            self.add_classes([images.classes[c] for c in np.unique(images.labels[labels < 0])])
            labels = self.labels_of(images.classes)[images.labels]
        images = ImageSet(images.sources, labels, tuple(self.classes), images.view)
        if isinstance(method, StreamMethod):
            on_device = to_device(torch.from_numpy(labels), self.engine.device)
            method.observe(Batch(batch.pixels, on_device, images, {}, batch.decoded))
        elif head is not None and features is not None:
            head.add(features, labels)
        else:
            index = len(self.totals) - 1
            method.learn(Stage(index, known, len(self.classes), self.plan, images=images))
        self.ledger = self.ledger.streamed(images)
        self._count(labels)

    def _update(self, offered: ImageSet, restore: str | Iterable[str], relabel: bool) -> Update:
        keys = self.keys_of(offered)
        ledger = migrations.ledger_knowing(self.method, self.ledger, offered, keys)
        plan = UpdatePlan(offered, keys, self.classes, ledger, self.retired, restore)
        if not relabel:
            plan.require_no_wholesale_relabelling(self.photos)
        if plan.moves:
            moves = some([f"{move.old!r} to {move.new!r}" for move in plan.moves])
            self._removable_head(f"relabel the photos that have moved from {moves}")
        partly_listed = {self.classes[label] for label in np.flatnonzero(~self.fully_listed())}
        if unchecked := [name for name in plan.images.classes if name in partly_listed]:
            plan.notes.append(
                f"Earlier photos of {some(unchecked)} came as statistics only and cannot be "
                "recognised. If any of these are the same, they now count twice."
            )
        old_classes, emptied = set(self.classes), []
        if len(plan.images):
            with self._transaction():
                self.ledger = ledger
                self._forget(plan.moved_rows)
                self.learn_stage(plan.images)
                emptied = self._drop_empty_classes()
            self.retired = plan.retired
        return Update(
            new_classes=[name for name in self.classes if name not in old_classes],
            added=dict(Counter(plan.images.classes[c] for c in np.sort(plan.images.labels))),
            relabelled=plan.moves,
            already_learnt=plan.already_learnt,
            emptied=emptied,
            skipped=[],
            notes=plan.notes,
        )

    def _forget(self, rows: np.ndarray) -> None:
        """Take these rows of the ledger out of the head. Their classes stay."""
        if len(rows):
            labels = self.ledger.labels[rows]
            head = self._removable_head("count once a photo that it has twice")
            head.remove(self.ledger.features(rows), labels)
            self.ledger = self.ledger.without(rows)
            self._count(labels, sign=-1)

    def _drop_empty_classes(self, also: Sequence[int] = ()) -> list[str]:
        """Drop the classes of which nothing is known, and `also` these. Return their names."""
        head = self.method.head_that_is(Removable)
        if head is None:
            return []
        is_kept = self._counts > 0
        is_kept[self.imported_classes()] = True
        is_kept[list(also)] = False
        dropped = [self.classes[label] for label in np.flatnonzero(~is_kept)]
        if dropped:
            head.keep_classes(torch.from_numpy(np.flatnonzero(is_kept)))
            self.ledger = self.ledger.keeping_classes(is_kept)
            self.holdout = self.holdout.keeping_classes(is_kept)
            self.classes = [self.classes[label] for label in np.flatnonzero(is_kept)]
            self._counts = self._counts[is_kept]
        self.totals = [len(self.classes)]  # such a head has no stages, and their list would grow
        return dropped

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Undo all changes to the model if the block fails."""
        before = dict(vars(self))  # all but the method are replaced rather than changed
        state = {name: t.to("cpu", copy=True) for name, t in self.method.state_dict().items()}
        try:
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the optimiser's memory
            self.method.cpu()
            self.classes = []  # should restoring fail too, nothing false is left
            self.method = _new_method(type(self.method), self.method.settings, self.engine)
            self._load_method(before["totals"], state)
            vars(self).update(before, method=self.method)
            raise

    def _change_engine(self, **changes: Any) -> None:
        """Give the method an engine that differs from its present one in these fields."""
        self.method.use_engine(replace(self.engine, **changes))

    @contextmanager
    def _watched_by(self, callbacks: Sequence[Callback]) -> Iterator[None]:
        """Give the method an engine with these callbacks for the block."""
        if callbacks:
            self._change_engine(callbacks=tuple(callbacks))
        try:
            yield
        finally:
            if callbacks:
                self._change_engine(callbacks=())

    def _load_method(self, totals: list[int], state: Mapping[str, Tensor]) -> None:
        """Give a method that has learnt nothing its saved structure and state."""
        for index, (known, total) in enumerate(zip([0, *totals], totals, strict=False)):
            self.grow(Layout(index, known, total, self.plan))
        if missing := sorted(self.method.state_dict().keys() - state.keys()):
            raise CambiumError(
                f"The saved state does not fit the method: it lacks {some(missing)}."
            )
        try:
            self.method.load_state_dict(state)
        except RuntimeError as error:
            raise CambiumError(f"The saved state does not fit the method: {error}") from error

    def _classes_with(self, class_names: Sequence[str]) -> list[str]:
        """Return the model's classes, and after them the new ones among these."""
        classes = {names.key(name): name for name in self.classes}
        for name in class_names:
            classes.setdefault(names.key(name), name)
        names.require_few_enough(len(classes))
        return list(classes.values())

    def _begin_stage(self, classes: list[str]) -> None:
        self._counts = np.pad(self._counts, (0, len(classes) - len(self.classes)))
        self.classes = classes
        self.totals = [*self.totals, len(classes)]

    def _count(self, labels: np.ndarray, sign: int = 1) -> None:
        self._counts = self._counts + sign * np.bincount(labels, minlength=len(self.classes))

    def _removable_head(self, action: str) -> Removable:
        head = self.method.head_that_is(Removable)
        if head is None or not self.can_remove:
            raise self._cannot(action)
        return head

    def _cannot(self, action: str) -> UnsuitableError:
        if self.method.trains_encoder:
            reason = "what it has learnt is trained into its weights"
        elif self.method.head_that_is(Removable) and not self.can_remove:
            reason = "this model was stored without its photos' features"
        else:
            reason = "its head has no way to"
        return UnsuitableError(
            f"{self.method.name} cannot {action}: {reason}. The default method can."
        )


def _new_method(method_class: type[Method], settings: Settings, engine: Engine) -> Method:
    """Create a method that has learnt nothing. Its first weights follow from the seed."""
    engine = replace(engine, stage=0, callbacks=())
    with engine.seeded("start"):
        return method_class(settings, engine).to(engine.device).eval()


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(extreme.isfinite() for extreme in tensor.aminmax())
