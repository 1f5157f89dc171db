"""Models that travel: sharing one without its photos' features, and merging several."""

import copy
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from cambium.data import names
from cambium.data.view import View
from cambium.errors import CambiumError, UnsuitableError, some
from cambium.methods.statistical import StatisticalMethod, statistical
from cambium.model import Model, load
from cambium.model.calibration import Calibration
from cambium.model.intake import resemblances
from cambium.model.ledger import Ledger
from cambium.model.retired import Retired
from cambium.service import differences
from cambium.store import versions

log = logging.getLogger(__name__)

SHARED = "shared"
FEW_PHOTOS = 3  # the mean of fewer says nearly as much as the ledger would


def share(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    with_ledger: bool = False,
    self_contained: bool = False,
    allow_small_classes: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Model:
    """Writes the newest version alone, with statistics only unless asked. Options go to `load`.

    A class of one or two photos gives their features away, so it stops the share unless allowed.
    """
    out = Path(out)
    if out.resolve() == Path(folder).resolve():
        raise CambiumError("A model cannot be shared into its own folder.")
    if found := versions.versions(out):
        if versions.read_manifest(out, found[-1]).note != SHARED:  # its history would be erased
            raise CambiumError(f"{out} already holds a model that is more than a share.")
        if not overwrite:
            raise CambiumError(f"{out} already holds a share. Replace it with --overwrite.")
    model = load(folder, ledger=with_ledger, **options)
    if not with_ledger and "stored-images" in model.method.needs:
        raise UnsuitableError(
            f"{model.method.name} keeps photos inside the model. --with-ledger shares them too."
        )
    if not with_ledger:
        if not isinstance(model.method, StatisticalMethod):  # its ledger is hashes, and no features
            model = load(folder, **options)
        if not allow_small_classes:
            _require_no_small_class(model)
        model.retired = Retired()
    with versions.locked(out):
        model.save(out, note=SHARED, overwrite=overwrite, self_contained=self_contained)
        versions.prune(out, keep=1)
    return model


def _require_no_small_class(model: Model) -> None:
    if small := [f"{name!r} ({n})" for name, n in model.photos.items() if 0 < n < FEW_PHOTOS]:
        raise CambiumError(
            f"Fewer than {FEW_PHOTOS} photos stand for {some(small, 20)}, so the share would give "
            "away those photos' features. Learn more photos of each, or accept that with "
            "--allow-small-classes (in Python, allow_small_classes=True)."
        )


def merge(models: Sequence[Model | str | os.PathLike[str]], **options: Any) -> Model:
    """A new model that has learnt all that these have. Folders are opened with the options."""
    parts = [part if isinstance(part, Model) else load(part, **options) for part in models]
    titles = [f"model {n}" if isinstance(m, Model) else str(m) for n, m in enumerate(models, 1)]
    _require_mergeable(parts, titles)
    first = parts[0]
    engine = copy.copy(first.engine)  # the merged model's view may be another
    engine.view = reduce(View.completed_by, (part.engine.view for part in parts))
    settings = first.method.settings.model_dump()
    merged = Model.on(engine, type(first.method), settings, first.precision)
    merged.retired = _retired(parts)
    merged.read_options = first.read_options
    # This calibration stays only if too few photos are listed to cross-validate.
    merged.calibration = Calibration.pooled([part.calibration for part in parts])
    ledger, holdout, unverifiable = Ledger(), Ledger(), Counter[int]()
    for part in parts:
        known, labels = merged.classes, merged.make_room(_present_names(part, parts))
        statistical(merged.method, "merge").absorb(statistical(part.method, "merge"), labels)
        ledger = ledger.extended(part.ledger, labels.numpy())
        holdout = holdout.extended(part.holdout, labels.numpy())
        unverifiable.update(labels[~part.fully_listed()].tolist())
        for note in resemblances(known, merged.classes[len(known) :]):
            log.warning("%s", note)
        merged.ancestors |= part.ancestors
        merged.weights = merged.weights or part.weights
    unverifiable.update(set(ledger.labels.tolist()) & unverifiable.keys())
    if common := [merged.classes[label] for label, count in unverifiable.items() if count > 1]:
        log.warning("Any photo of %s that several of the models have counts twice.", some(common))
    merged.ledger = replace(
        ledger,
        removed=frozenset().union(*(part.ledger.removed for part in parts)),
        origins=frozenset().union(*(part.ledger.origins for part in parts)),
        unlisted=frozenset().union(*(part.ledger.unlisted for part in parts)),
    ).identified(ledger.keys_at())
    firsts = np.unique(holdout.ranks, return_index=True)[1]
    merged.holdout = holdout.without(np.setdiff1d(np.arange(len(holdout)), firsts))
    merged.drop_from_holdout(merged.ledger.keys_at())
    merged.forget(_surplus(merged))
    merged.tidy()
    if not any(part.calibration.outdated for part in parts):  # theirs hold for the merged model
        merged.calibration = merged.calibration.model_copy(update={"outdated": False})
    if back := [name for name in merged.classes if names.key(name) in merged.retired.removed]:
        log.warning("Kept, although one of the models had removed them: %s.", some(back))
    return merged


def _require_mergeable(parts: list[Model], titles: list[str]) -> None:
    if len(parts) < 2:
        raise CambiumError("Merging takes at least two models.")
    for part in parts:
        statistical(part.method, "be merged")
    for (first, title), (second, other_title) in combinations(zip(parts, titles, strict=True), 2):
        if found := differences.between(first, second):
            raise CambiumError(
                f"{title} and {other_title} cannot be merged: they differ in {some(found)}. "
                "Create the models alike; --view KEY=VALUE sets a field of the view."
            )
        one, other = first.ledger, second.ledger
        if one.unlisted & (other.unlisted | other.origins) or other.unlisted & one.origins:
            raise CambiumError(
                f"{title} and {other_title} descend from the same model, and statistics alone "
                "cannot tell which photos they have in common. Merge each site's newest share "
                "once. Sites that start from a common model need its ledger, and --with-ledger."
            )


def _present_names(part: Model, parts: list[Model]) -> list[str]:
    """Its classes, under the names that a copy of the same model has given them since."""
    kin = _retired([other for other in parts if other.ledger.origins & part.ledger.origins]).renamed
    own = part.retired.renamed
    found = {c: c if names.key(c) in own else kin.get(names.key(c), c) for c in part.classes}
    if renamed := [f"{old!r} as {new!r}" for old, new in found.items() if old != new]:
        log.warning("Merged under the name that another copy gave it: %s.", some(renamed))
    return list(found.values())


def _retired(parts: list[Model]) -> Retired:
    renamed = {old: new for part in reversed(parts) for old, new in part.retired.renamed.items()}
    removed = {key for part in parts for key in part.retired.removed}
    return Retired(renamed=renamed, removed=sorted(removed))


def _surplus(model: Model) -> np.ndarray:
    """The rows that learning everything in one place would not have."""
    ledger, keys = model.ledger, model.ledger.keys_at()
    kept, disputed, unwanted = [], [], 0
    for rows in ledger.rows_of(keys).values():
        if any(ledger.was_removed(keys[row]) for row in rows):
            unwanted += 1
        elif len(rows) > 1 and len(labels := set(ledger.labels[rows].tolist())) > 1:
            disputed.append(" and ".join(model.classes[label] for label in sorted(labels)))
        else:
            kept.append(rows[0])
    if disputed:
        between = some(sorted(set(disputed)))
        log.warning(
            "Left out %d photos that the models label differently: %s.", len(disputed), between
        )
    if unwanted:
        log.warning("Left out %d photos that one of the models had removed.", unwanted)
    return np.setdiff1d(np.arange(len(ledger)), kept)
