"""Sorting the photos offered to a model into new, known, moved and unwanted ones."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cambium.data import names
from cambium.data.images import ImageSet
from cambium.data.photo_ids import PhotoKey
from cambium.errors import CambiumError, counted, some, suggestion
from cambium.model.ledger import Ledger
from cambium.model.record import Retired

MOST_JOINED = 2  # classes that may be poured into one without a flag


@dataclass(frozen=True)
class Move:
    """Photos that go from one class to another."""

    old: str
    new: str
    photos: int


@dataclass(frozen=True)
class Update:
    """What `Model.learn` has done."""

    new_classes: list[str]
    added: dict[str, int]
    """For each class, the photos that it gained, relabelled ones included."""
    relabelled: list[Move]
    already_learnt: int
    emptied: list[str]
    """Classes that are gone, because all their photos were relabelled."""
    skipped: list[str]
    """A line on each unreadable image that was left out."""
    notes: list[str]
    """On photos that were left out for other reasons, and on names."""

    @property
    def images(self) -> int:
        return sum(self.added.values())


@dataclass(frozen=True)
class Removal:
    """What `Model.remove` has done."""

    classes: list[str]
    photos: int
    not_learnt: list[str]
    """Photos that were asked for, but which the ledger does not hold."""


class UpdatePlan:
    """Splits the offered photos, which have these keys, into new, already learnt and relabelled.

    `restore` names classes of the data to take up although they were removed or renamed.
    """

    images: ImageSet
    """To be learnt: new and moved photos, once each, under the model's names."""
    moved_rows: np.ndarray
    """The moved photos' rows in the ledger."""

    def __init__(
        self,
        offered: ImageSet,
        keys: Sequence[PhotoKey],
        classes: Sequence[str],
        ledger: Ledger,
        retired: Retired,
        restore: Iterable[str] = (),
    ) -> None:
        self._offered, self._restored = offered, _restored_keys(restore, offered)
        self._keys = keys
        self.retired = retired.without(self._restored)
        self.notes: list[str] = []
        rows = ledger.rows_of(keys)
        self._learnt_as = {i: [classes[ledger.labels[row]] for row in of] for i, of in rows.items()}
        current = {names.key(name): name for name in classes}
        targets = {label: self._target(label, current) for label in offered.present}
        chosen = self._choose(targets, ledger)
        self.images = ImageSet.from_names(
            [offered.sources[position] for position in chosen],
            list(chosen.values()),
            filter(None, targets.values()),
        )
        moved = {keys[position].pixels: name for position, name in chosen.items()}
        moved = {image_id: name for image_id, name in moved.items() if image_id in rows}
        self.moved_rows = np.array([row for i in moved for row in rows[i]], np.int64)
        pairs = Counter((self._learnt_as[image_id][0], name) for image_id, name in moved.items())
        self.moves = [Move(*pair, photos) for pair, photos in pairs.items()]
        self.notes += resemblances(
            classes, [c for c in self.images.classes if names.key(c) not in current]
        )

    def require_no_wholesale_relabelling(self, photos: Mapping[str, int]) -> None:
        """Refuse moves that look like data which was read one folder too high.

        `photos` counts the model's photos of each class. Such moves drop classes, and either
        relabel most of the model's photos or pour several classes into one.
        """
        leaving = Counter[str]()
        moves = [move for move in self.moves if names.key(move.new) not in self._restored]
        for move in moves:
            leaving[move.old] += move.photos
        emptied = [name for name, count in leaving.items() if count >= photos[name]]
        dropped = [name for name in emptied if name not in self.images.classes]
        sources = Counter(move.new for move in moves if move.old in dropped)
        is_most = 2 * leaving.total() > sum(photos.values())
        if dropped and (is_most or max(sources.values()) > MOST_JOINED):
            raise CambiumError(
                f"This would relabel {leaving.total()} of the model's "
                f"{counted(sum(photos.values()), 'photo')} as {some(list(map(repr, sources)))}, "
                f"and drop {some(list(map(repr, dropped)))}. Check that the data is the folder "
                "that holds the class folders. If you mean it, add --relabel (in Python, "
                "relabel=True)."
            )

    def _target(self, label: int, current: dict[str, str]) -> str | None:
        """Return the model's name for a class of the data, or None if it is not to be learnt."""
        name = self._offered.classes[label]
        own, renamed = current.get(names.key(name)), self.retired.renamed.get(names.key(name))
        if own and renamed:  # the name has passed to another class: the photos tell which is meant
            positions = np.flatnonzero(self._offered.labels == label).tolist()
            ids = [self._keys[position].pixels for position in positions]
            votes = Counter(learnt for i in ids for learnt in self._learnt_as.get(i, ()))
            own = own if votes[own] >= votes[renamed] else None
        if own:
            return own
        if renamed:
            self.notes.append(f"{name!r} was renamed, so its photos count as {renamed!r}.")
            return current.get(names.key(renamed), renamed)
        if names.key(name) in self.retired.removed:
            self.notes.append(f"Left out {name!r}, which was removed. --restore brings it back.")
            return None
        return name

    def _choose(self, targets: dict[int, str | None], ledger: Ledger) -> dict[int, str]:
        """Return the class for each position whose photo is to be learnt."""
        offered, unwanted = self._offered, []
        wanted: dict[bytes, dict[str, int]] = defaultdict(dict)
        for position, label in enumerate(offered.labels.tolist()):
            key, target = self._keys[position], targets[label]
            if target is None:
                continue
            is_removed = ledger.was_removed(key) and key.pixels not in self._learnt_as
            if is_removed and names.key(offered.classes[label]) not in self._restored:
                unwanted.append(offered.sources[position].name)
            else:
                wanted[key.pixels].setdefault(target, position)
        if unwanted:
            self.notes.append(
                f"Left out removed photos: {some(unwanted)}. --restore CLASS brings them back."
            )
        chosen, self.already_learnt = {}, 0
        for image_id, places in wanted.items():
            known = not places.keys().isdisjoint(self._learnt_as.get(image_id, ()))
            self.already_learnt += known
            if len(places) > 1:
                files = (f"{offered.sources[at].name} ({name})" for name, at in places.items())
                outcome = "it keeps its class" if image_id in self._learnt_as else "it is left out"
                self.notes.append(
                    f"One photo has several classes, so {outcome}: {', '.join(files)}."
                )
            elif not known:
                ((name, position),) = places.items()
                chosen[position] = name
        return chosen


def resemblances(known: Iterable[str], new: Iterable[str]) -> list[str]:
    """Return a note on each new name that may be another spelling of an earlier one."""
    seen = {names.outline(name): name for name in known}
    return [
        f"{name!r} is a class of its own, although it looks like {other!r}."
        for name in new
        if (other := seen.setdefault(names.outline(name), name)) != name
    ]


def _restored_keys(restore: Iterable[str], offered: ImageSet) -> set[str]:
    wanted, present = [restore] if isinstance(restore, str) else list(restore), offered.classes
    for name in wanted:
        if names.key(name) not in map(names.key, present):
            raise CambiumError(
                f"The data has no class {name!r} to restore.{suggestion(name, present)}"
            )
    return set(map(names.key, wanted))
