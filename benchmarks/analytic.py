"""Heads on frozen ViT-B/16 features: their accuracy and their time.

python benchmarks/analytic.py CIFAR_100_FOLDER [--only heads search]

The first run encodes the images, which takes an hour on two cores, and is not timed.
"""

import json
import time

from common import CAMBIUM, encode, measure, run_parts

FROZEN = ["--set", "adaptation=none"]
HEADS = {
    "layered": [],
    "whitened-cosine": [],
    "lda": [],
    "simplecil": [],
    "fecam": FROZEN,
    "acil": [],
    "anacp": FROZEN,
    "ranpac": FROZEN,
    "loranpac": ["--set", "width=3000"],
}


def heads(data, scratch):
    """Whole processes, with saving the model."""
    run = [*CAMBIUM, "run", "--data", data, "--increment", 10, "--preprocess", "uncropped"]
    run += ["--format", "json", "--no-progress"]
    encode(data)
    for method, flags in HEADS.items():
        found = measure(*run, "--method", method, *flags, "--out", scratch / method)
        result = json.loads(found.output)
        accuracies = f"{result['average_accuracy']:.2f} / {result['final_accuracy']:.2f}"
        costs = f"{found.seconds:.0f} | {found.peak_gb:.1f} | {result['stored_bytes'] / 1e6:.0f}"
        print(f"| `{method}` | {accuracies} | {costs} |", flush=True)


def search(data, scratch):
    """RanPAC's choice of λ for one stage of CIFAR-100, beside a dense solve for each candidate."""
    import numpy as np
    import torch

    import cambium
    from cambium.data.reading import read
    from cambium.heads.ridge import RIDGES, RandomFeatures, best_ridge

    model, train = cambium.Model(preprocess="uncropped"), read(data).train.of_classes(range(10))
    train = train.subset(np.random.default_rng(0).permutation(len(train)))
    features = model.engine.features(train.with_view(model.engine.view))
    h, fitted = RandomFeatures(features.shape[1], 10_000)(features), int(0.8 * len(train))
    start = time.perf_counter()
    ours = best_ridge(h, train.labels, fitted)
    middle, targets = time.perf_counter(), torch.eye(10)[train.labels]
    gram, right, errors = h[:fitted].T @ h[:fitted], h[:fitted].T @ targets[:fitted], []
    for ridge in RIDGES:
        weight = torch.linalg.solve(gram + ridge * torch.eye(len(gram)), right)
        errors.append(float((h[fitted:] @ weight - targets[fitted:]).square().mean()))
    fast, slow = middle - start, time.perf_counter() - middle
    print(f"λ = {ours:g} in {fast:.1f} s; densely {RIDGES[np.nanargmin(errors)]:g} in {slow:.1f} s")


if __name__ == "__main__":
    run_parts(__doc__, {"heads": heads, "search": search})
