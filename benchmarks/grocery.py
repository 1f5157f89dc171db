"""The default method on the Grocery Store dataset: accuracy, fairness, confidence and "unknown".

python benchmarks/grocery.py DATASET_FOLDER [--split val] [--backbone NAME] [--methods NAME...]

The folder holds the authors' train.txt, val.txt and test.txt. Only the training photos are learnt.
Choose anything with `--split val`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import cambium
from cambium import defaults
from cambium.data.objects import read_pair

FEW_CLASSES, FEW_PHOTOS, UNKNOWN_CLASSES, SITES, DRAWS, RATE = 20, 3, 20, 3, 5, 0.05


def read_split(root, split):
    lines = (root / f"{split}.txt").read_text().splitlines()
    paths = [root / line.partition(",")[0].strip() for line in lines]
    return read_pair(paths, [path.parent.name for path in paths])


def one_class_at_a_time(model, train, test, rng):
    for label in rng.permutation(train.present):
        model.learn(train.of_classes([label]))
    found = cambium.evaluate(model, test, unknown=RATE)
    return found.accuracy, found.calibration_error, found.false_rejections


def some_with_few_photos(model, train, test, rng):
    few = rng.choice(
        [c for c in train.present if train.classes[c] in test.classes], FEW_CLASSES, False
    )
    kept = [rng.choice(np.flatnonzero(train.labels == c), FEW_PHOTOS, False) for c in few]
    model.learn(train.subset(np.concatenate([np.flatnonzero(~np.isin(train.labels, few)), *kept])))
    found = cambium.evaluate(model, test)
    return found.accuracy, np.mean([found.per_class[train.classes[c]] for c in few])


def some_never_learnt(model, train, test, rng):
    model.learn(train.of_classes(rng.permutation(train.present)[UNKNOWN_CLASSES:]))
    found = cambium.evaluate(model, test, unknown=RATE)
    return found.false_rejections, found.false_acceptances


def merged_statistics(model, train, test, rng):
    """Each class is at two of the sites, which have half of its photos each."""
    sites = (train.labels + rng.integers(2, size=len(train))) % SITES
    with tempfile.TemporaryDirectory() as scratch:
        shares = [Path(scratch, f"share-{site}") for site in range(SITES)]
        for site, share in enumerate(shares):
            own = cambium.Model.from_engine(model.engine, type(model.method), {}, model.precision)
            own.learn(train.subset(sites == site))
            own.save(Path(scratch, str(site)))
            cambium.share(Path(scratch, str(site)), share)
        found = cambium.evaluate(cambium.merge(shares), test, unknown=RATE)
    return found.accuracy, found.calibration_error, found.false_rejections


CASES = (
    (one_class_at_a_time, 1, ("accuracy", "calibration error", "false rejections")),
    (some_with_few_photos, DRAWS, ("accuracy", "on those")),
    (some_never_learnt, DRAWS, ("false rejections", "false acceptances")),
    (merged_statistics, 1, ("accuracy", "calibration error", "false rejections")),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--backbone", default=defaults.BACKBONE)
    parser.add_argument("--methods", nargs="+", default=[defaults.METHOD, "lda", "simplecil"])
    parser.add_argument("--preprocess", help="in place of each method's own")
    arguments = parser.parse_args()
    train, test = (read_split(arguments.data, split) for split in ("train", arguments.split))
    for method in arguments.methods:
        for case, draws, names in CASES:
            found = [
                case(
                    cambium.Model(method, arguments.backbone, preprocess=arguments.preprocess),
                    train,
                    test,
                    np.random.default_rng(n),
                )
                for n in range(draws)
            ]
            figures = (f"{name} {x:.1f}" for name, x in zip(names, np.mean(found, 0), strict=True))
            print(f"{method}, {case.__name__.replace('_', ' ')}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
