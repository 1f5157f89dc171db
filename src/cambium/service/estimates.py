"""What an update did to each class, estimated by cross-validation."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from cambium.errors import some
from cambium.heads.base import CrossValidatable
from cambium.model import cross_validation
from cambium.model.ledger import Ledger
from cambium.model.model import Model
from cambium.model.update_plan import Update

Z = 1.96  # for 95% intervals
ENOUGH_RECALL = 60  # a class needs more photos while its interval reaches below this
MOST_CONFUSIONS = 3
OLD_PER_CHANGED = 30  # the old classes most like a changed one are the ones that it can harm


@dataclass(frozen=True)
class Recall:
    """A class's recall in percent, with Wilson's 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, right: int, photos: int) -> "Recall":
        middle = (right + Z**2 / 2) / (photos + Z**2)
        half = Z / (photos + Z**2) * math.sqrt(right * (photos - right) / photos + Z**2 / 4)
        return cls(
            100 * right / photos, max(0, 100 * (middle - half)), min(100, 100 * (middle + half))
        )


@dataclass(frozen=True)
class ClassReport:
    """A class that an update has added or given photos, and how well it is recognised."""

    name: str
    is_new: bool
    added: int
    photos: int
    recall: Recall | None
    confused_with: dict[str, int]
    """The classes that most of its held-out photos were wrongly given to."""
    needs_more_photos: bool | None


@dataclass(frozen=True)
class Effect:
    """Cross-validated accuracy in percent, on old classes that the update did not touch."""

    before: float
    after: float
    photos: int
    classes: int
    """The number tested: all `untouched` ones, or those most like the changed classes."""
    untouched: int
    harmed: dict[str, float]
    """The classes that lose most, and how many points of recall."""


@dataclass(frozen=True)
class Snapshot:
    """A model's knowledge at one moment."""

    head: CrossValidatable | None
    ledger: Ledger
    classes: list[str]

    @classmethod
    def of(cls, model: Model) -> "Snapshot":
        head = _cross_validatable_head(model)
        return cls(None if head is None else head.subset(), model.ledger, model.classes)


class Estimates:
    """Cross-validates an update. `gaps` has a sentence on everything that cannot be estimated."""

    def __init__(self, before: Snapshot, model: Model, update: Update) -> None:
        self._model = model
        self._labels = {name: label for label, name in enumerate(model.classes)}
        self._testable = cross_validation.testable(model.ledger, len(model.classes))
        self.gaps: list[str] = []
        self.effect: Effect | None = None
        changed = [self._labels[name] for name in update.added]
        answers = {}
        if (head := _cross_validatable_head(model)) is None:
            self.gaps.append(
                f"Recall and the effect on old classes: {model.method.name} would have to learn "
                "again for each fold. --check measures them on held-out photos."
            )
        elif len(model.classes) == 1:
            self.gaps.append("Recall: the model has only one class.")
        else:
            answers = self._answers(head, changed)
            self.effect = self._effect(before, head, changed, update)
        photos, new = model.photos, set(update.new_classes)
        self.classes = [
            self._report(name, name in new, added, photos[name], answers.get(self._labels[name]))
            for name, added in update.added.items()
        ]

    def _answers(self, head: CrossValidatable, changed: list[int]) -> dict[int, Counter[int]]:
        tested = [label for label in changed if self._testable[label]]
        answers: dict[int, Counter[int]] = {}
        listed = self._model.fully_listed()
        if unlisted := [self._model.classes[label] for label in tested if not listed[label]]:
            self.gaps.append(f"Recall of {some(unlisted)}: the ledger lacks some of their photos.")
            tested = [label for label in tested if listed[label]]
        if lone := [self._model.classes[c] for c in changed if not self._testable[c]]:
            self.gaps.append(f"Recall of {some(lone)}: that takes at least two photos.")
        for start in range(0, len(tested), cross_validation.MOST_CLASSES):
            group = tested[start : start + cross_validation.MOST_CLASSES]
            candidates = cross_validation.candidate_classes(head, group, len(self._labels))
            answers |= _held_out_answers(head, self._model.ledger, group, candidates)
        return answers

    def _report(
        self, name: str, is_new: bool, added: int, photos: int, answers: Counter[int] | None
    ) -> ClassReport:
        if answers is None:
            return ClassReport(name, is_new, added, photos, None, {}, photos < 2 or None)
        label = self._labels[name]
        recall = Recall.of(answers[label], answers.total())
        wrong = [(self._model.classes[c], n) for c, n in answers.most_common() if c != label]
        confusions = dict(wrong[:MOST_CONFUSIONS])
        return ClassReport(
            name, is_new, added, photos, recall, confusions, recall.low < ENOUGH_RECALL
        )

    def _effect(
        self, before: Snapshot, head: CrossValidatable, changed: list[int], update: Update
    ) -> Effect | None:
        names = self._model.classes
        touched = {*update.added, *(move.old for move in update.relabelled)}
        untouched = [self._labels[name] for name in before.classes if name not in touched]
        if mixed := [name for name in before.classes if name in touched and name in self._labels]:
            self.gaps.append(
                f"The change for {some(mixed)}: their photos are not the same before and after. "
                "--check measures it on held-out photos."
            )
        if unseen := [names[label] for label in untouched if not self._testable[label]]:
            self.gaps.append(
                f"The effect on {some(unseen)}: the ledger has fewer than two photos of each. "
                "--check measures it on held-out photos."
            )
        old = np.array([label for label in untouched if self._testable[label]])
        if not len(old) or before.head is None:
            return None
        if len(old) > cross_validation.FEWEST_CLASSES:
            scores = cross_validation.similarities(head, changed[: cross_validation.MOST_CLASSES])
            closeness = (scores - scores.amax(1, keepdim=True)).amax(0).numpy()
            old = old[np.argsort(-closeness[old], kind="stable")][: OLD_PER_CHANGED * len(changed)]
        tested = cross_validation.sample(self._model.ledger, old.tolist())
        candidates = [
            *cross_validation.candidate_classes(head, tested, len(names)),
            *changed[: cross_validation.ALL_CANDIDATES],
        ]
        formerly = {name: label for label, name in enumerate(before.classes)}
        candidate_names = {*(names[label] for label in candidates), *update.emptied}
        former_candidates = candidate_names & formerly.keys()
        then = _held_out_answers(
            before.head,
            before.ledger,
            [formerly[names[label]] for label in tested],
            [formerly[name] for name in former_candidates],
        )
        now = _held_out_answers(head, self._model.ledger, tested, candidates)
        right_then = np.array([then[formerly[names[c]]][formerly[names[c]]] for c in tested])
        right_now, photos = np.array([(now[c][c], now[c].total()) for c in tested]).T
        losses = 100 * (right_then - right_now) / photos
        worst = np.argsort(-losses, kind="stable")[:MOST_CONFUSIONS]
        return Effect(
            before=float(100 * right_then.sum() / photos.sum()),
            after=float(100 * right_now.sum() / photos.sum()),
            photos=int(photos.sum()),
            classes=len(tested),
            untouched=len(untouched),
            harmed={names[tested[at]]: float(losses[at]) for at in worst if losses[at] > 0},
        )


def _cross_validatable_head(model: Model) -> CrossValidatable | None:
    return model.method.head_that_is(CrossValidatable) if model.can_remove else None


def _held_out_answers(
    head: CrossValidatable, ledger: Ledger, classes: list[int], candidates: list[int]
) -> dict[int, Counter[int]]:
    """Return, for each class, how often each label was predicted for its photos."""
    validator = cross_validation.CrossValidator(head, ledger, classes, candidates)
    truth = validator.columns[validator.labels]
    predicted = validator.columns[validator.scores().argmax(1).numpy()]
    return {label: Counter(predicted[truth == label].tolist()) for label in classes}
