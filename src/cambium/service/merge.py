"""Models that travel: sharing one without its photos' features, and merging several."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from cambium.data import names
from cambium.errors import CambiumError, UnsuitableError, some
from cambium.model.io import load
from cambium.model.model import Model
from cambium.model.record import Retired
from cambium.model.update_plan import resemblances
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
    """Copy a model for others: its newest version, with statistics only unless asked.

    Args:
        folder: The model's folder.
        out: The copy's folder.
        with_ledger: Include each photo's features, and any stored photos.
        self_contained: Include the backbone's weights, so that it loads with no network.
        allow_small_classes: Share even a class of one or two photos, whose statistics give their
            features away. Otherwise such a class stops the share.
        overwrite: Replace an earlier share in `out`.
        **options: Those of `load`.

    Returns:
        The model as it was shared.

    Example:
        ```python
        cambium.share("north", "from-north")
        ```
    """
    out = Path(out)
    if out.resolve() == Path(folder).resolve():
        raise CambiumError("A model cannot be shared into its own folder.")
    if numbers := versions.versions(out):
        if versions.read_manifest(out, numbers[-1]).note != SHARED:  # its history would be erased
            raise CambiumError(f"{out} already holds a model that is more than a share.")
        if not overwrite:
            raise CambiumError(
                f"{out} already holds a share. Replace it with --overwrite (in Python, "
                "overwrite=True)."
            )
    model = load(folder, ledger=with_ledger, **options)
    if not with_ledger:
        if "stored-images" in model.method.needs:
            raise UnsuitableError(
                f"{model.method.name} keeps photos inside the model. --with-ledger shares them too."
            )
        if not allow_small_classes:
            _require_no_small_class(model)
        if not model.can_remove:  # its ledger has hashes and no features, and so is shared
            model = load(folder, **options)
        model.drop_private_details()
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
    """Merge models of one kind into one that has learnt all their photos.

    Args:
        models: Two or more models, or their folders.
        **options: Those of `load`, for the folders.

    Returns:
        A new model, which is not saved yet.

    Example:
        ```python
        cambium.merge(["from-north", "from-south"]).save("everywhere")
        ```
    """
    parts = [part if isinstance(part, Model) else load(part, **options) for part in models]
    titles = [f"model {n}" if isinstance(m, Model) else str(m) for n, m in enumerate(models, 1)]
    _require_mergeable(parts, titles)
    class_names = [_present_names(part, parts) for part in parts]
    merged = Model.merged(parts, class_names)
    for note in resemblances([], merged.classes):
        log.warning("%s", note)
    if common := _unverifiable_classes(parts, class_names):
        log.warning("Any photo of %s that several of the models have counts twice.", some(common))
    if back := [name for name in merged.classes if names.key(name) in merged.retired.removed]:
        log.warning("Kept, although one of the models had removed them: %s.", some(back))
    return merged


def _unverifiable_classes(parts: list[Model], class_names: list[list[str]]) -> list[str]:
    """Return the classes that several parts have, and one of them as statistics only."""
    owners, unlisted = Counter[str](), {}
    for part, names_here in zip(parts, class_names, strict=True):
        for name, is_listed in zip(names_here, part.fully_listed(), strict=True):
            owners[names.key(name)] += 1
            if not is_listed:
                unlisted[names.key(name)] = name
    return [name for key, name in unlisted.items() if owners[key] > 1]


def _require_mergeable(parts: list[Model], titles: list[str]) -> None:
    if len(parts) < 2:
        raise CambiumError("Merging takes at least two models.")
    for part in parts:
        part.mergeable_head()
    for (first, title), (second, other_title) in combinations(zip(parts, titles, strict=True), 2):
        if different := differences.between(first, second):
            raise CambiumError(
                f"{title} and {other_title} cannot be merged: they differ in {some(different)}. "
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
    """Return a part's classes, under the names that a copy of it has given them since."""
    copies = [other.retired for other in parts if other.ledger.origins & part.ledger.origins]
    kin = Retired.joined(copies).renamed
    former = part.retired.renamed
    present = {c: c if names.key(c) in former else kin.get(names.key(c), c) for c in part.classes}
    if renamed := [f"{old!r} as {new!r}" for old, new in present.items() if old != new]:
        log.warning("Merged under the name that another copy gave it: %s.", some(renamed))
    return list(present.values())
