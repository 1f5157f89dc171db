"""Changing the model in a folder: one writer at a time, and all or nothing."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cambium import metrics
from cambium.data.reading import read
from cambium.errors import CambiumError, RejectedError, counted, some
from cambium.methods.base import Method
from cambium.model import Model, Update, load
from cambium.model.options import ModelOptions, Runtime
from cambium.service import differences
from cambium.service.estimates import ClassReport, Effect, Estimates, Snapshot
from cambium.service.evaluating import Holdout
from cambium.store import versions


@dataclass(frozen=True)
class Check:
    """Accuracies in percent, on held-out photos."""

    before: float | None
    after: float | None
    """Both on the photos of classes that the model had before, if it had any."""
    photos: int
    new_classes: float | None
    left_out: int
    """Photos that the model has learnt, or whose class it lacks."""
    passed: bool


@dataclass(frozen=True)
class Report:
    update: Update
    classes: list[ClassReport]
    """Those that are new, or have gained photos."""
    effect: Effect | None
    not_estimated: list[str]
    check: Check | None
    version: int | None = None
    """The version that was saved, if one was."""


@contextmanager
def editing(
    folder: str | os.PathLike[str], note: str = "edited", **options: Any
) -> Iterator[Model]:
    """Yields the newest version, and saves it if the block succeeds. Other writers wait.

    The options are those of `load`.
    """
    versions.existing(Path(folder))
    with versions.locked(Path(folder)):
        model = load(folder, **options)
        yield model
        model.save(folder, note=note)


def learn(
    folder: str | os.PathLike[str],
    data: Any = None,
    *,
    check: Any = None,
    max_drop: float | None = None,
    dry_run: bool = False,
    restore: str | Iterable[str] = (),
    skip_unreadable: bool = False,
    self_contained: bool = False,
    **options: Any,
) -> Report:
    """Creates or extends the model in a folder, and reports what changed.

    If accuracy on `check`'s photos of old classes falls by more than `max_drop` points, it raises
    `RejectedError`. The options are those of `Model`, or with `classifier` those of
    `from_classifier`. If the model exists, those that are given must agree with it.
    """
    folder = Path(folder)
    if max_drop is not None and (check is None or not 0 <= max_drop < math.inf):
        raise CambiumError("--max-drop takes a number of points from 0 up, and goes with --check.")
    if data is None and "classifier" not in options:
        raise CambiumError("Give the photos to learn.")
    versions.require_writable(folder)
    offered, check = (None if given is None else read(given) for given in (data, check))
    with nullcontext() if dry_run else versions.locked(folder):
        is_new = not versions.versions(folder)
        model = _create(**options) if is_new else _open(folder, **options)
        checker = None if check is None else _Checker(model, Holdout(model, check, skip_unreadable))
        before, update = Snapshot.of(model), Update([], {}, [], 0, [], [], [])
        if offered is not None:
            update = model.learn(offered, skip_unreadable=skip_unreadable, restore=restore)
        if is_new and not model.classes:
            raise CambiumError(" ".join(["No photo is left to learn.", *update.notes[:5]]))
        report = Report(update, [], None, [], checker.verdict(max_drop or 0) if checker else None)
        if update.images:
            found = Estimates(before, model, update)
            report = replace(
                report, classes=found.classes, effect=found.effect, not_estimated=found.gaps
            )
        if report.check and not report.check.passed:
            raise RejectedError(
                f"Accuracy on the old classes would fall from {report.check.before:.1f}% to "
                f"{report.check.after:.1f}%, by more than the {max_drop or 0:g} points that "
                "--max-drop allows. The model is unchanged.",
                report,
            )
        changed = is_new or update.images or (self_contained and model.weights is None)
        if dry_run or not changed:
            return report
        version = model.save(folder, note=_note(update, is_new), self_contained=self_contained)
    return replace(report, version=version)


class _Checker:
    """Is made before an update, and asked after it."""

    def __init__(self, model: Model, holdout: Holdout) -> None:
        self.model, self.holdout, self.had_classes = model, holdout, bool(model.classes)
        self.old, self.was_right = holdout.truth(model) >= 0, holdout.right(model)
        self._require_old_photos(self.old)

    def verdict(self, max_drop: float) -> Check:
        unseen = ~self.holdout.learnt(self.model)
        old, right = self.old & unseen, self.holdout.right(self.model)
        new = (self.holdout.truth(self.model) >= 0) & ~self.old & unseen
        self._require_old_photos(old)
        lost = int(self.was_right[old].sum()) - int(right[old].sum())
        return Check(
            before=metrics.percent(self.was_right[old]),
            after=metrics.percent(right[old]),
            photos=int(old.sum()),
            new_classes=metrics.percent(right[new]),
            left_out=int((~old & ~new).sum()),
            passed=bool(100 * lost <= max_drop * old.sum()),
        )

    def _require_old_photos(self, old: np.ndarray) -> None:
        if self.had_classes and not old.any():
            raise CambiumError(
                "The check needs photos of the model's old classes that it has not learnt, and the "
                "holdout has none."
            )


def _create(classifier: Any = None, labels: Any = None, **options: Any) -> Model:
    if classifier is not None:
        from cambium.service.importing import from_classifier

        return from_classifier(classifier, labels, **options)
    if labels is not None:
        raise CambiumError("--labels names the outputs of a classifier that --from gives.")
    return Model(**options)


def _open(
    folder: Path,
    method: str | type[Method] | None = None,
    plan: tuple[int, int] | None = None,
    **options: Any,
) -> Model:
    runtime = {name: value for name, value in options.items() if name in Runtime.model_fields}
    if "classifier" in options or "labels" in options:
        model = load(folder, method=method, **runtime)
        found = differences.from_import(model, _create(**options))
    else:
        request = ModelOptions.parse(options, "A model")
        model = load(folder, method=method, weights=request.weights, **runtime)
        found = differences.from_request(model, request, plan)
    if found:
        raise CambiumError(
            f"{folder} and this request differ in {some(found)}. A model keeps what it was "
            "created with: leave the option out, or start another model."
        )
    return model


def _note(update: Update, is_new: bool) -> str:
    moved = sum(move.photos for move in update.relabelled)
    parts = [
        "created" if is_new else "",
        f"learnt {counted(update.images - moved, 'photo')}" if update.images > moved else "",
        f"relabelled {moved}" if moved else "",
        f"new: {some(update.new_classes)}" if update.new_classes else "",
    ]
    return "; ".join(filter(None, parts)) or "added the backbone's weights"
