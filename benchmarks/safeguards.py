"""What the safeguards of a model in service catch and cost, on the Grocery Store dataset.

python benchmarks/safeguards.py DATASET_FOLDER STRANGERS [--split val] [--backbone NAME]

STRANGERS is a folder of photos that show no groceries. Choose anything with `--split val`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from grocery import read_split
from PIL import Image

import cambium
from cambium import defaults
from cambium.data.decoding import as_file
from cambium.data.objects import read_pair
from cambium.service.check import class_losses

MAX_DROP, UPDATES, DRAWS, PHOTOS = 10, 100, 3, 20


def learnt(like, images):
    """A new model on the engine of another, which holds the features."""
    model = cambium.Model.from_engine(like.engine, type(like.method), {}, like.precision)
    model.learn(images)
    return model


def drawn(images, classes, count, rng):
    """For each class, the rows of so many of its images."""
    return [rng.permutation(np.flatnonzero(images.labels == c))[:count] for c in classes]


def best_classes(model, images):
    return np.array(model.classes)[model.scores(images)["head"].argmax(1)]


def confidence(like, train, test, strangers):
    model = learnt(like, train)
    for title, images in (("known", test), ("strangers", strangers)):
        scores = model.scores(images)["head"]
        softmax = 100 * (scores / model.calibration.temperature).softmax(1).amax(1)
        ours = 100 * model.calibration.probabilities(scores).amax(1)
        print(
            f"Confidence for {len(images)} {title}: mean {ours.mean():.1f}, highest "
            f"{ours.max():.1f}; by the softmax alone {softmax.mean():.1f} and {softmax.max():.1f}"
        )


def check(like, train, test, strangers):
    """One product is added. It is harmless if no class loses over MAX_DROP on all test photos."""
    rng, truth = np.random.default_rng(0), np.array(test.classes)[test.labels]
    for classes in (12, 80):
        outcomes = {6: [], 12: []}
        for _ in range(UPDATES):
            *old, new = rng.permutation(train.present)[: classes + 1]
            *old_rows, new_rows = drawn(train, [*old, new], PHOTOS, rng)
            model = learnt(like, train.subset(np.concatenate(old_rows)))
            before = best_classes(model, test) == truth
            model.learn(train.subset(new_rows))
            after = best_classes(model, test) == truth
            tested = [test.classes.index(c) for c in model.classes[:-1] if c in test.classes]
            worst = max(100 * (before.astype(int) - after)[test.labels == c].mean() for c in tested)
            for count, stops in outcomes.items():
                rows = np.concatenate(drawn(test, tested, count, rng))
                right = before[rows], after[rows]
                losses = class_losses(list(test.classes), test.labels[rows], *right, MAX_DROP)
                overall = 100 * (right[0].mean() - right[1].mean()) > MAX_DROP
                stops.append((worst, overall or not all(loss.passed for loss in losses)))
        for count, stops in outcomes.items():
            worst, stopped = map(np.array, zip(*stops, strict=True))
            harmless, harmful = stopped[worst <= MAX_DROP], stopped[worst >= 25]
            print(
                f"Check of {classes} classes with {count} photos each stops {harmless.sum()} of "
                f"{len(harmless)} harmless updates, and {harmful.sum()} of {len(harmful)} that "
                "cost a class 25 points or more"
            )


def overlap(like, train, test, strangers):
    """Two sites have a share of each class's photos in common, and are merged from statistics."""
    for photos, common in ((20, 10), (20, 18), (6, 4)):
        figures = []
        for seed in range(DRAWS):
            rows = drawn(train, train.present, photos, np.random.default_rng(seed))
            own = (photos - common) // 2
            sites = [[each[:-own] for each in rows], [each[own:] for each in rows]]
            with tempfile.TemporaryDirectory() as scratch:
                for site, chosen in enumerate(sites):
                    learnt(like, train.subset(np.concatenate(chosen))).save(f"{scratch}/{site}")
                    cambium.share(f"{scratch}/{site}", f"{scratch}/share-{site}")
                twice = cambium.merge([f"{scratch}/share-0", f"{scratch}/share-1"])
            once = learnt(like, train.subset(np.concatenate(rows)))
            once.calibration = twice.calibration
            results = [cambium.evaluate(model, test, unknown=0.05) for model in (once, twice)]
            figures.append([(r.accuracy, r.calibration_error, r.false_rejections) for r in results])
        once, twice = np.mean(figures, 0).round(1)
        print(
            f"{common} of {photos} photos in common; accuracy, calibration error and false "
            f"rejections if they count once: {once}, twice: {twice}"
        )


def depth(like, train, test, strangers):
    """Grey copies of twelve products' photos, in 8 bits and as 10 bits in 16-bit files."""
    rng = np.random.default_rng(0)
    chosen = rng.permutation(test.classes)[:12]

    def copies(images, top):
        labels = [images.classes.index(name) for name in chosen]
        images = images.subset(np.concatenate(drawn(images, labels, 12, np.random.default_rng(0))))
        greys = (np.asarray(source.open().convert("L")) * (top / 255) for source in images.sources)
        dtype = np.uint8 if top == 255 else np.uint16
        files = [as_file(Image.fromarray(grey.round().astype(dtype))) for grey in greys]
        return read_pair(files, [images.classes[label] for label in images.labels])

    for top, view in ((255, {}), (1023, {}), (1023, {"pixel_range": (0, 65535)})):
        model = cambium.Model(backbone=like.engine.backbone.name, view=view, progress=False)
        model.learn(copies(train, top))
        accuracy = cambium.evaluate(model, copies(test, top)).accuracy
        print(f"Values up to {top} in the range {model.engine.view.pixel_range}: {accuracy:.1f}")


def main():
    parts = {part.__name__: part for part in (confidence, check, overlap, depth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("strangers", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--backbone", default=defaults.BACKBONE)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    train, test = (read_split(arguments.data, split) for split in ("train", arguments.split))
    like = cambium.Model(backbone=arguments.backbone, progress=False)
    strangers = like.read(arguments.strangers, "learn").train
    for name in arguments.only:
        parts[name](like, train, test, strangers)


if __name__ == "__main__":
    main()
