"""The scenarios: how a dataset is cut into stages, and what each stage is tested on.

To add one, write a function that returns a `Scenario`, list it in `BUILDERS`, and allow its name in
`RunOptions.scenario` or `RunOptions.domains`.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cambium import metrics
from cambium.data import domains, names
from cambium.data.decoding import as_file
from cambium.data.images import ImageSet
from cambium.data.sources import ArraySource, Source
from cambium.data.view import View
from cambium.engine import randomness
from cambium.engine.batches import decode_batch
from cambium.engine.core import RESIDENT_BYTES
from cambium.errors import CambiumError, suggestion
from cambium.model.model import Model

if TYPE_CHECKING:
    from cambium.experiments.benchmark_data import BenchmarkData
    from cambium.experiments.options import RunOptions

log = logging.getLogger(__name__)

USUAL_STAGES = 20  # of Permuted and Rotated MNIST, since Lopez-Paz and Ranzato, 2017
USUAL_BLUR = 0.5
MOST_STAGES = 5000  # a result has two tables of stages by stages
MOST_ACCURACIES = 16_000_000  # and each class's accuracy after each stage


@dataclass(frozen=True)
class Scenario:
    """The stages of a benchmark: the training images of each, and the test images of all."""

    kind: str
    """`class`, `task` or `domain`."""
    classes: list[str]
    """In the order in which they arrive. All image sets are numbered by it."""
    totals: list[int]
    """The number of classes after each stage."""
    train: Callable[[int], ImageSet]
    """From a stage's index to its training images."""
    train_images: int
    """The number of training images in all stages."""
    test: ImageSet
    test_stages: np.ndarray
    """The stage that each test image belongs to."""
    domains: list[str] | None = None
    """The name of each stage's domain, in the domain scenario."""

    def description(self) -> dict[str, Any]:
        """Return what a run's settings record of the scenario."""
        sizes = np.diff([0, *self.totals]).tolist()
        entries = {"scenario": self.kind, "class_order": self.classes, "stage_sizes": sizes}
        return entries | ({"domains": self.domains} if self.domains else {})

    def test_rows(self, first: int, last: int) -> np.ndarray:
        """Return the positions of the test images of these stages, the last included."""
        return np.flatnonzero((self.test_stages >= first) & (self.test_stages <= last))

    def width(self, stage: int, scored: int) -> int:
        """Return the number of classes that compete, for a model that scores so many."""
        return len(self.classes) if self.domains else max(scored, self.totals[stage])

    def mask_scores(self, scores: Tensor, stages: np.ndarray, stage: int) -> Tensor:
        """Return the scores of images from these stages, with -inf for each class ruled out."""
        if missing := self.width(stage, scores.shape[1]) - scores.shape[1]:
            scores = F.pad(scores, (0, missing), value=-np.inf)
        if self.kind != "task":
            return scores
        others = stages[:, None] != metrics.stage_of_classes(self.totals)[: scores.shape[1]]
        return scores.masked_fill(torch.from_numpy(others), -np.inf)

    def answers(self, scores: Tensor, rows: np.ndarray, stage: int) -> metrics.Answers:
        """Return the answers that these scores give for the test images at `rows`."""
        masked = self.mask_scores(scores, self.test_stages[rows], stage).numpy()
        return metrics.Answers.of(masked, self.test.labels[rows], self.totals[: stage + 1])

    def summary(
        self, answers: metrics.Answers, rows: np.ndarray, stage: int, scored: int
    ) -> metrics.Accuracies:
        """Return the metrics of the answers for the test images at `rows`."""
        domains = self.test_stages[rows] if self.domains else None
        classes = self.width(stage, scored)
        totals = self.totals[: stage + 1]
        return metrics.accuracies(answers, self.test.labels[rows], classes, totals, domains)

    def evaluate(self, scores: Tensor, rows: np.ndarray, stage: int) -> metrics.Accuracies:
        """Return the metrics of the scores for the test images at `rows`."""
        return self.summary(self.answers(scores, rows, stage), rows, stage, scores.shape[1])

    def in_class_order(self, scores: Tensor, model: Model) -> Tensor:
        """Put the model's columns in the order of `classes`. In a stream they come in another."""
        if model.classes == self.classes[: len(model.classes)]:
            return scores
        labels = model.labels_of(self.classes)
        labels = labels[: np.flatnonzero(labels >= 0).max(initial=-1) + 1]
        return scores[:, labels].masked_fill_(torch.from_numpy(labels < 0), -np.inf)

    def blurred(self, share: float, seed: int) -> Self:
        """Move each image's moment in the stream by up to half that share of a stage."""
        last = len(self.totals) - 1
        unblurred = lru_cache(3)(self.train)

        def of_stage(index: int) -> ImageSet:
            near = range(max(0, index - 1), min(last, index + 1) + 1)
            parts = list(map(unblurred, near))
            times = []
            for stage, images in zip(near, parts, strict=True):
                within, shift = randomness.generator(seed, "blur", stage).random((2, len(images)))
                times.append(stage + within + share * (shift - 0.5))
            moments = np.concatenate(times)
            rows = np.flatnonzero(np.floor(moments).clip(0, last) == index)
            return sum(parts[1:], parts[0]).subset(rows[moments[rows].argsort()])

        return replace(self, train=of_stage)


def build_scenario(options: "RunOptions", data: "BenchmarkData", view: View) -> Scenario:
    """Cut the data into the stages that the options ask for."""
    name = (options.domains or "folders") if options.scenario == "domain" else options.scenario
    scenario = BUILDERS[name](options, data, view)
    if not len(scenario.test):
        raise CambiumError("None of the chosen classes has a test image.")
    if options.boundaries == "blurred":
        return scenario.blurred(options.blur or USUAL_BLUR, options.seed)
    return scenario


def new_classes(options: "RunOptions", data: "BenchmarkData", view: View) -> Scenario:
    """Bring new classes in each stage: class-incremental and task-incremental learning."""
    order = list(data.train.classes)
    if options.class_order:
        order = explicit_order(order, options.class_order)
    elif options.shuffle:
        order = pilot_order(order, options.seed)
    sizes = stage_sizes(len(order), options.init_cls, options.increment, options.stage_sizes)
    totals = list(accumulate(sizes))
    chosen = np.flatnonzero(np.isin(data.train.classes, order))
    train, test = (each.of_classes(chosen).numbered_as(order) for each in (data.train, data.test))
    stage_of = metrics.stage_of_classes(totals)

    def of_stage(index: int) -> ImageSet:
        return train.subset(stage_of[train.labels] == index)

    return Scenario(
        options.scenario, order, totals, of_stage, len(train), test, stage_of[test.labels]
    )


def split_domains(options: "RunOptions", data: "BenchmarkData", view: View) -> Scenario:
    """Give each stage's first class one label, its second another, and so on."""
    split = new_classes(options, data, view)
    starts = np.array([0, *split.totals[:-1]])
    sizes = np.diff([0, *split.totals])
    positions = np.arange(len(split.classes)) - starts.repeat(sizes)
    classes = tuple(f"position {number + 1}" for number in range(sizes.max()))

    def relabelled(images: ImageSet) -> ImageSet:
        return replace(images, labels=positions[images.labels], classes=classes)

    return replace(
        split,
        classes=list(classes),
        totals=np.maximum.accumulate(sizes).tolist(),
        train=lambda index: relabelled(split.train(index)),
        test=relabelled(split.test),
        domains=[", ".join(split.classes[a:b]) for a, b in zip(starts, split.totals, strict=True)],
    )


def folder_domains(options: "RunOptions", data: "BenchmarkData", view: View) -> Scenario:
    """Make a stage of each domain's folder. The data's classes are pairs of domain and class."""
    pairs = [name.split(names.DOMAIN_SEPARATOR, 1) for name in data.train.classes]
    order = list(dict.fromkeys(domain for domain, _ in pairs))
    if options.domain_order:
        order = explicit_order(order, options.domain_order, "domain")
    elif options.shuffle:
        order = pilot_order(order, options.seed)
    stage_of = np.array([order.index(domain) if domain in order else -1 for domain, _ in pairs])
    labels: dict[str, int] = {}
    classes: list[str] = []
    totals = []
    label_of = np.zeros(len(pairs), np.int64)
    for index in range(len(order)):
        for pair in np.flatnonzero(stage_of == index):
            name = pairs[pair][1]
            label_of[pair] = labels.setdefault(names.key(name), len(labels))
            if len(labels) > len(classes):
                classes.append(name)
        totals.append(len(classes))

    def among(images: ImageSet, stages: Sequence[int]) -> ImageSet:
        chosen = images.subset(np.isin(stage_of[images.labels], stages))
        return replace(chosen, labels=label_of[chosen.labels], classes=tuple(classes))

    test_stages = stage_of[data.test.labels]
    return Scenario(
        "domain",
        classes,
        totals,
        train=lambda index: among(data.train, [index]),
        train_images=len(among(data.train, range(len(order)))),
        test=among(data.test, range(len(order))),
        test_stages=test_stages[test_stages >= 0],
        domains=order,
    )


def transformed_domains(options: "RunOptions", data: "BenchmarkData", view: View) -> Scenario:
    """Give every stage all images, under a permutation or a rotation of its own."""
    plain = new_classes(options.model_copy(update={"shuffle": False}), data, view)
    count = options.stages or USUAL_STAGES
    rng = randomness.generator(options.seed, "domains")
    if options.domains == "permuted":
        changes = {
            f"permutation {n + 1} of seed {options.seed}": domains.permutation(view.resize, rng)
            for n in range(count)
        }
    else:
        angles = enumerate(rng.uniform(0, 180, count), 1)
        changes = {f"rotation {n} by {angle:.1f}°": domains.rotation(angle) for n, angle in angles}
    square = view.replace(size=view.resize, border=0)
    stages = [plain.train(index) for index in range(len(plain.totals))]
    train = _Transformable(sum(stages[1:], stages[0]).with_view(square))
    test = _Transformable(plain.test.with_view(square))
    named_changes = list(changes.items())
    tests = [test.under(*pair) for pair in named_changes]
    return replace(
        plain,
        totals=[len(plain.classes)] * count,
        train=lambda index: train.under(*named_changes[index]),
        train_images=count * plain.train_images,
        test=sum(tests[1:], tests[0]),
        test_stages=np.arange(count).repeat(len(plain.test)),
        domains=list(changes),
    )


BUILDERS = {
    "class": new_classes,
    "task": new_classes,
    "split": split_domains,
    "folders": folder_domains,
    "permuted": transformed_domains,
    "rotated": transformed_domains,
}
"""By the option `scenario`, or by `domains` for the domain scenario."""


class _Transformable:
    """Images as squares. Few or small ones are decoded once and transformed together."""

    def __init__(self, images: ImageSet) -> None:
        self.images = images
        fits = len(images) * images.view.size**2 * images.view.channels <= RESIDENT_BYTES // 8
        self.decoded = decode_batch(images) if fits else None

    def under(self, name: str, change: domains.Change) -> ImageSet:
        def content(row: int) -> bytes:
            return as_file(change(decode_batch(self.images.subset([row])))[0])

        titles = [f"{source.name} ({name})" for source in self.images.sources]
        if self.decoded is None:
            sources = [Source(title, partial(content, row)) for row, title in enumerate(titles)]
        else:
            sources = list(map(ArraySource, titles, change(self.decoded).numpy()))
        return replace(self.images, sources=sources)


# Which classes or domains arrive when


def pilot_order(classes: Sequence[str], seed: int) -> list[str]:
    """Shuffle the classes with NumPy's legacy generator, as iCaRL, PyCIL and PILOT do."""
    return [classes[index] for index in np.random.RandomState(seed).permutation(len(classes))]


def explicit_order(
    classes: Sequence[str], wanted: Sequence[str | int], kind: str = "class"
) -> list[str]:
    """Return the classes that a user listed. Numbers are positions, unless they are names."""
    known = {names.key(name): name for name in classes}
    keys = [names.key(str(entry)) for entry in wanted]
    if all(key.isdecimal() and key not in known for key in keys):
        known = {str(index): name for index, name in enumerate(classes)}
    seen = set()
    for entry, key in zip(wanted, keys, strict=True):
        if key not in known:
            hint = suggestion(key, classes)
            raise CambiumError(f"The {kind} order has {entry!r}, which the data lacks.{hint}")
        if key in seen:
            raise CambiumError(f"The {kind} order has {entry!r} twice.")
        seen.add(key)
    if len(keys) < len(classes):
        log.warning(
            "The %s order leaves out %d of %d.", kind, len(classes) - len(keys), len(classes)
        )
    return [known[key] for key in keys]


def stage_sizes(
    classes: int, first: int | None, increment: int | None, explicit: Sequence[int] | None = None
) -> list[int]:
    """Return the number of classes in each stage. A remainder forms a smaller last stage."""
    sizes = list(explicit or _even_sizes(classes, first, increment))
    if sum(sizes) != classes:
        raise CambiumError(f"The stage sizes add up to {sum(sizes)}, not {classes} classes.")
    if len(sizes) > MOST_STAGES:
        raise CambiumError(f"{len(sizes):,} stages are more than the limit of {MOST_STAGES:,}.")
    if (accuracies := sum(accumulate(sizes))) > MOST_ACCURACIES:
        raise CambiumError(
            f"{len(sizes):,} stages would record {accuracies:,} accuracies of classes, more than "
            f"the limit of {MOST_ACCURACIES:,}. Choose larger stages."
        )
    return sizes


def _even_sizes(classes: int, first: int | None, increment: int | None) -> list[int]:
    if first and first > classes:
        raise CambiumError(f"The first stage cannot have {first} classes: there are {classes}.")
    increment = increment or first or max(2, math.ceil(classes / 10))
    first = min(first or increment, classes)
    return [first, *(min(increment, classes - done) for done in range(first, classes, increment))]
