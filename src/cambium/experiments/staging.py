"""Cutting a dataset into stages: by class, by folder, or by a change to its images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from cambium import metrics
from cambium.data import domains, names
from cambium.data.decoding import as_file
from cambium.data.images import ImageSet
from cambium.data.sources import ArraySource, Source
from cambium.data.view import View
from cambium.engine import randomness
from cambium.engine.core import RESIDENT_BYTES
from cambium.engine.loading import decode_batch
from cambium.errors import CambiumError
from cambium.experiments import ordering
from cambium.experiments.benchmark_data import BenchmarkData
from cambium.experiments.options import RunOptions
from cambium.experiments.scenario import Scenario

USUAL_STAGES = 20  # of Permuted and Rotated MNIST, since Lopez-Paz and Ranzato, 2017
USUAL_BLUR = 0.5


def build(options: RunOptions, data: BenchmarkData, view: View) -> Scenario:
    if options.scenario != "domain":
        found = _by_class(options, data)
    elif options.domains == "split":
        found = _by_position(_by_class(options, data))
    elif options.domains in ("permuted", "rotated"):
        found = _changed(options, _by_class(options, data, shuffle=False), view)
    else:
        found = _by_folder(options, data)
    if not len(found.test):
        raise CambiumError("None of the chosen classes has a test image.")
    if options.boundaries == "blurred":
        return found.blurred(options.blur or USUAL_BLUR, options.seed)
    return found


def _by_class(options: RunOptions, data: BenchmarkData, shuffle: bool = True) -> Scenario:
    order = list(data.train.classes)
    if options.class_order:
        order = ordering.explicit_order(order, options.class_order)
    elif options.shuffle and shuffle:
        order = ordering.pilot_order(order, options.seed)
    sizes = ordering.stage_sizes(
        len(order), options.init_cls, options.increment, options.stage_sizes
    )
    chosen, totals = np.flatnonzero(np.isin(data.train.classes, order)), list(accumulate(sizes))
    train, test = (each.of_classes(chosen).numbered_as(order) for each in (data.train, data.test))
    stage_of = metrics.stage_of_classes(totals)

    def of_stage(index: int) -> ImageSet:
        return train.subset(stage_of[train.labels] == index)

    return Scenario(
        options.scenario, order, totals, of_stage, len(train), test, stage_of[test.labels]
    )


def _by_position(split: Scenario) -> Scenario:
    """Each stage's first class gets one label, its second another, and so on."""
    starts, sizes = np.array([0, *split.totals[:-1]]), np.diff([0, *split.totals])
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


def _by_folder(options: RunOptions, data: BenchmarkData) -> Scenario:
    pairs = [name.split(domains.SEPARATOR, 1) for name in data.train.classes]
    order = list(dict.fromkeys(domain for domain, _ in pairs))
    if options.domain_order:
        order = ordering.explicit_order(order, options.domain_order, "domain")
    elif options.shuffle:
        order = ordering.pilot_order(order, options.seed)
    stage_of = np.array([order.index(domain) if domain in order else -1 for domain, _ in pairs])
    labels: dict[str, int] = {}
    classes: list[str] = []
    totals, label_of = [], np.zeros(len(pairs), np.int64)
    for index in range(len(order)):
        for pair in np.flatnonzero(stage_of == index):
            label_of[pair] = labels.setdefault(names.key(pairs[pair][1]), len(labels))
            classes += [pairs[pair][1]] * (len(labels) - len(classes))
        totals.append(len(classes))

    def among(images: ImageSet, stages: Sequence[int]) -> ImageSet:
        chosen = images.subset(np.isin(stage_of[images.labels], stages))
        return replace(chosen, labels=label_of[chosen.labels], classes=tuple(classes))

    every, test_stages = range(len(order)), stage_of[data.test.labels]
    return Scenario(
        "domain",
        classes,
        totals,
        lambda index: among(data.train, [index]),
        len(among(data.train, every)),
        among(data.test, every),
        test_stages[test_stages >= 0],
        order,
    )


def _changed(options: RunOptions, plain: Scenario, view: View) -> Scenario:
    """Every stage has all images, under a permutation or a rotation of its own."""
    count, rng = options.stages or USUAL_STAGES, randomness.generator(options.seed, "domains")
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
    train, test = (
        _Changeable(each.with_view(square)) for each in (sum(stages[1:], stages[0]), plain.test)
    )
    tests, listed = [test.under(*pair) for pair in changes.items()], list(changes.items())
    return replace(
        plain,
        totals=[len(plain.classes)] * count,
        train=lambda index: train.under(*listed[index]),
        train_images=count * plain.train_images,
        test=sum(tests[1:], tests[0]),
        test_stages=np.arange(count).repeat(len(plain.test)),
        domains=list(changes),
    )


class _Changeable:
    """Images as squares. Few or small ones are decoded once and changed together."""

    def __init__(self, images: ImageSet) -> None:
        view, self.images = images.view, images
        fits = len(images) * view.size**2 * view.channels <= RESIDENT_BYTES // 8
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
