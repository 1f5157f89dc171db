"""Whole runs of Split MNIST, and `partial_fit` over a million examples.

python benchmarks/small_nets.py MNIST_DATA_DIR [--only split million]
"""

import sys
import time
from pathlib import Path

from common import CAMBIUM, measure, run_parts

RECIPES = Path(__file__).parents[1] / "recipes/mnist-buzzega/split"
EXAMPLES, BATCH = 1_000_000, 100


def split(data, scratch):
    for name in ("er-500", "derpp-500", "online-ewc"):
        places = ["--config", RECIPES / f"{name}.toml", "--data-dir", data, "--out", scratch / name]
        print(f"{name}: {measure(*CAMBIUM, 'run', *places)}")


def million(data, scratch):
    for method in ("derpp", "lda"):
        print(measure(sys.executable, __file__, "--stream", method, data).output, end="")


def stream(method, data):
    import numpy as np

    import cambium
    from cambium.data.reading import read
    from cambium.experiments.machine import peak_memory_mb

    train, rng = read("named:mnist", Path(data)).train, np.random.default_rng(0)
    pixels = np.stack([source.pixels for source in train.sources])
    model, tenths = cambium.Model(method, "scratch:mlp-100-100"), []
    for _ in range(10):
        batches = rng.integers(len(pixels), size=(EXAMPLES // BATCH // 10, BATCH))
        start = time.perf_counter()
        for rows in batches:
            model.partial_fit(pixels[rows], train.labels[rows])
        milliseconds = 1000 * (time.perf_counter() - start) / len(batches)
        tenths.append(f"{milliseconds:.2f} ms a batch, {peak_memory_mb():.0f} MB")
    print(f"{method}: first tenth {tenths[0]}; last tenth {tenths[-1]}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--stream"]:
        stream(*sys.argv[2:])
    else:
        run_parts(__doc__, {"split": split, "million": million})
