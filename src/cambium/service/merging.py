"""Models that travel: sharing one without its photos' features, and merging several."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from cambium.data import names
from cambium.errors import CambiumError, UnsuitableError, some
from cambium.methods.statistical import StatisticalMethod, statistical
from cambium.model import Model, load
from cambium.model.calibration import Calibration
from cambium.model.intake import resemblances
from cambium.model.ledger import BLOCK_ROWS, Ledger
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
    overwrite: bool = False,
    **options: Any,
) -> Model:
    """Writes the newest version alone, with statistics only unless asked. Options go to `load`."""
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
        elif few := [name for name, count in model.photos.items() if 0 < count < FEW_PHOTOS]:
            log.warning("With so few photos, the statistics show their features: %s.", some(few))
        model.retired = Retired()
    model.save(out, keep=1, note=SHARED, overwrite=overwrite, self_contained=self_contained)
    return model


def merge(models: Sequence[Model | str | os.PathLike[str]], **options: Any) -> Model:
    """A new model that has learnt all that these have. Folders are opened with the options."""
    parts = [part if isinstance(part, Model) else load(part, **options) for part in models]
    titles = [f"model {n}" if isinstance(m, Model) else str(m) for n, m in enumerate(models, 1)]
    _require_mergeable(parts, titles)
    first = parts[0]
    merged = Model.on(
        first.engine, type(first.method), first.method.settings.model_dump(), first.precision
    )
    merged.retired, ledger = _retired(parts), Ledger()
    # This calibration stays only if too few photos are listed to cross-validate.
    merged.calibration = Calibration.pooled([part.calibration for part in parts])
    for part in parts:
        known, labels = merged.classes, merged.make_room(_present_names(part, parts))
        statistical(merged.method, "merge").absorb(statistical(part.method, "merge"), labels)
        for start in range(0, len(part.ledger), BLOCK_ROWS):
            rows = np.arange(start, min(start + BLOCK_ROWS, len(part.ledger)))
            ledger = ledger.added(
                part.ledger.ids_at(rows),
                labels.numpy()[part.ledger.labels[rows]],
                part.ledger.features(rows),
            )
        for note in resemblances(known, merged.classes[len(known) :]):
            log.warning("%s", note)
        merged.ancestors |= part.ancestors
        merged.weights = merged.weights or part.weights
    merged.ledger = replace(
        ledger,
        removed=frozenset().union(*(part.ledger.removed for part in parts)),
        origins=frozenset().union(*(part.ledger.origins for part in parts)),
        unlisted=frozenset().union(*(part.ledger.unlisted for part in parts)),
    )
    merged.forget(_surplus(merged))
    merged.tidy()
    if back := [name for name in merged.classes if names.key(name) in merged.retired.removed]:
        log.warning("Kept, although one of the models had removed them: %s.", some(back))
    return merged


def _require_mergeable(parts: list[Model], titles: list[str]) -> None:
    if len(parts) < 2:
        raise CambiumError("Merging takes at least two models.")
    for part, title in zip(parts, titles, strict=True):
        statistical(part.method, "be merged")
        if found := differences.between(parts[0], part):
            raise CambiumError(
                f"{titles[0]} and {title} cannot be merged: they differ in {some(found)}."
            )
    ledgers = (part.ledger for part in parts)
    for (one, title), (other, other_title) in combinations(zip(ledgers, titles, strict=True), 2):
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
    ledger, kept, disputed = model.ledger, [], []
    for image_id, rows in ledger.rows_of(ledger.ids_at(np.arange(len(ledger)))).items():
        if len(rows) > 1 and len(labels := set(ledger.labels[rows].tolist())) > 1:
            disputed.append(" and ".join(model.classes[label] for label in sorted(labels)))
        elif image_id not in ledger.removed:
            kept.append(rows[0])
    if disputed:
        between = some(sorted(set(disputed)))
        log.warning(
            "Left out %d photos that the models label differently: %s.", len(disputed), between
        )
    if unwanted := len(ledger.rows_of(list(ledger.removed))):
        log.warning("Left out %d photos that one of the models had removed.", unwanted)
    return np.setdiff1d(np.arange(len(ledger)), kept)
