"""Changing the model in a folder: one writer at a time, and all or nothing."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from cambium.data.read_options import ReadOptions
from cambium.data.reading import read
from cambium.data.splits import Splits
from cambium.errors import CambiumError, RejectedError, counted, some
from cambium.methods.base.method import Method
from cambium.model.io import load
from cambium.model.model import Model
from cambium.model.options import ModelOptions, Runtime
from cambium.model.record import Record
from cambium.model.update_plan import Update
from cambium.service import differences
from cambium.service.check import Check, Checker
from cambium.service.estimates import ClassReport, Effect, Estimates, Snapshot
from cambium.service.evaluate import Holdout
from cambium.store import versions


@dataclass(frozen=True)
class UpdateReport:
    """What `cambium.learn` has changed, and how well the model is estimated to know it."""

    update: Update
    classes: list[ClassReport]
    """Those that are new, or have gained photos."""
    effect: Effect | None
    """What the update costs the old classes, by cross-validation."""
    not_estimated: list[str]
    """A sentence on each figure that is missing, and why."""
    check: Check | None
    version: int | None = None
    """The version that was saved, if one was."""


@contextmanager
def editing(
    folder: str | os.PathLike[str], note: str = "edited", **options: Any
) -> Iterator[Model]:
    """Load a model, and save it if the block succeeds. Other writers wait meanwhile.

    Args:
        folder: The model's folder.
        note: What is changed, for the history.
        **options: Those of `load`.

    Yields:
        The newest version of the model.

    Example:
        ```python
        with cambium.editing("shop", "dropped cola") as model:
            model.remove("cola")
        ```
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
    relabel: bool = False,
    skip_unreadable: bool = False,
    self_contained: bool = False,
    keep: int | None = None,
    **options: Any,
) -> UpdateReport:
    """Create or extend the model in a folder, and report what changed.

    Args:
        folder: The model's folder.
        data: Labelled photos, as for `Model.learn`; with labels apart, `(images, labels)`.
        check: Held-out photos of the old classes, in any such form.
        max_drop: The points that those classes, together or singly, may lose on them; by default 0.
        dry_run: Report, and save nothing.
        restore: As for `Model.learn`.
        relabel: As for `Model.learn`.
        skip_unreadable: As for `Model.learn`.
        self_contained: As for `Model.save`.
        keep: As for `Model.save`.
        **options: Those of `ReadOptions` and of `Model`, or with `classifier` those of
            `from_classifier`. If the model exists, the latter must agree with it.

    Returns:
        The report, with the version's number if one was saved.

    Raises:
        RejectedError: If the check fails. Its `report` says what the update would have done.

    Example:
        ```python
        report = cambium.learn("shop", "delivery", check="checks", max_drop=10)
        print(report.classes[0].recall)
        ```
    """
    folder = Path(folder)
    if max_drop is not None and (check is None or not 0 <= max_drop < math.inf):
        raise CambiumError(
            "--max-drop takes a number of points from 0 up, and goes with --check (in Python, "
            "max_drop and check)."
        )
    if data is None and "classifier" not in options:
        raise CambiumError("Give the photos to learn.")
    versions.require_writable(folder)
    asked = {name: options.pop(name) for name in ReadOptions.model_fields if name in options}
    offered, check, read_options = _read(folder, data, check, asked)  # before any download
    with nullcontext() if dry_run else versions.locked(folder):
        is_new = not versions.versions(folder)
        model = _create(**options) if is_new else _open(folder, **options)
        checker = None if check is None else Checker(model, Holdout(model, check, skip_unreadable))
        before, update = Snapshot.of(model), Update([], {}, [], 0, [], [], [])
        if offered is not None:
            update = model.learn(
                offered, skip_unreadable=skip_unreadable, restore=restore, relabel=relabel
            )
        if is_new and not model.classes:
            raise CambiumError(" ".join(["No photo is left to learn.", *update.notes[:5]]))
        verdict = checker.verdict(max_drop or 0) if checker else None
        report = UpdateReport(update, [], None, [], verdict)
        if update.images:
            estimates = Estimates(before, model, update)
            report = UpdateReport(
                update, estimates.classes, estimates.effect, estimates.gaps, verdict
            )
        if report.check and not report.check.passed:
            message = f"{report.check.reason(max_drop or 0)} The model is unchanged."
            raise RejectedError(message, report)
        changes = _changes(update, is_new)
        if self_contained and not model.is_self_contained and not changes:
            changes.append("added the backbone's weights")
        if read_options != model.read_options and not changes:
            changes.append("remembered how to read the data")
        if keep is not None and not changes:
            changes.append(f"keeps {counted(keep, 'version')}")
        if dry_run or not changes:
            return report
        model.remember_reading(**read_options.model_dump())
        version = model.save(folder, keep, note="; ".join(changes), self_contained=self_contained)
    return replace(report, version=version)


def _read(
    folder: Path, data: Any, check: Any, asked: dict[str, Any]
) -> tuple[Splits | None, Splits | None, ReadOptions]:
    """List the data and the check's photos, and also return the options to remember."""
    options = ReadOptions.parse(asked, "Reading data")
    remembered, classes = ReadOptions(), []
    if numbers := versions.versions(folder):
        record = Record.of(versions.read_manifest(folder, numbers[-1]), folder)
        remembered, classes = record.read_options, record.classes
    combined = remembered.replace(**options.model_dump(exclude_none=True))
    reader = partial(read, shown=True, known_classes=classes)
    if data is not None:
        data = reader(data, options=options, remembered=remembered, purpose="learn")
    if check is not None:
        check = reader(check, remembered=combined, purpose="test")
    return data, check, combined


def _create(classifier: Any = None, labels: Any = None, **options: Any) -> Model:
    if classifier is not None:
        from cambium.service.import_classifier import from_classifier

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
    """Load the model, and refuse options that differ from those it was created with."""
    runtime = {name: value for name, value in options.items() if name in Runtime.model_fields}
    if "classifier" in options or "labels" in options:
        model = load(folder, method=method, **runtime)
        different = differences.from_import(model, _create(**options))
    else:
        request = ModelOptions.parse(options, "A model")
        model = load(folder, method=method, weights=request.weights, **runtime)
        different = differences.from_request(model, request, plan)
    if different:
        raise CambiumError(
            f"{folder} and this request differ in {some(different)}. A model keeps what it was "
            "created with: leave the option out, or start another model."
        )
    return model


def _changes(update: Update, is_new: bool) -> list[str]:
    """Return the parts of a version's note."""
    moved = sum(move.photos for move in update.relabelled)
    parts = [
        "created" if is_new else "",
        f"learnt {counted(update.images - moved, 'photo')}" if update.images > moved else "",
        f"relabelled {moved}" if moved else "",
        f"new: {some(update.new_classes)}" if update.new_classes else "",
    ]
    return list(filter(None, parts))
