"""The time of a sweep on cached features, and of a report on 500 runs.

python benchmarks/studies.py CIFAR_100_FOLDER [--only sweep report]

The sweep's own report goes to runs/five-heads.
"""

import json
import random

from common import CAMBIUM, encode, measure, run_parts

SWEEP = """
data = {data}
preprocess = "uncropped"
increment = 10
jobs = 2
grid.seed = [1, 2, 3, 4, 5]
grid.method = ["layered", "whitened-cosine", "lda", "simplecil", "graft"]
"""


def sweep(data, scratch):
    encode(data)
    (scratch / "sweep.toml").write_text(SWEEP.format(data=json.dumps(str(data))))
    command = [*CAMBIUM, "sweep", scratch / "sweep.toml", "--out", scratch / "sweep"]
    print(f"five methods by five class orders: {measure(*command).seconds:.0f} s")
    measure(*CAMBIUM, "report", scratch / "sweep", "--out", "runs/five-heads")
    print(f"again, with all finished: {measure(*command).seconds:.0f} s")


def report(data, scratch):
    """Copies of one real run of ten stages, under other names and seeds, with noise added."""
    small = ["--train-per-class", 2, "--test-per-class", 2, "--image-size", 32, "--set", "epochs=5"]
    backbone = ["--backbone", "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "--format", "json"]
    run = [*CAMBIUM, "run", "--method", "l2p", "--data", data, "--out", scratch / "run"]
    text = measure(*run, *small, *backbone).output
    for tables, methods, seeds in ((1, 20, 25), (1, 100, 5), (5, 20, 5)):
        folder = scratch / f"{tables}-{methods}"
        for number in range(tables * methods * seeds):
            result, (table, rest) = json.loads(text), divmod(number, methods * seeds)
            result["settings"] |= {"method": f"method-{rest // seeds}", "seed": rest % seeds}
            result["settings"]["data"]["fingerprint"] = str(table)
            for stage in result["stages"]:
                stage["top1"] += random.random() + rest // seeds / 2
            (folder / str(number)).mkdir(parents=True)
            (folder / str(number) / "results.json").write_text(json.dumps(result))
        found = measure(*CAMBIUM, "report", folder, "--out", scratch / "report")
        print(f"{tables} × {methods} methods × {seeds} seeds: {found.seconds:.1f} s")


if __name__ == "__main__":
    run_parts(__doc__, {"sweep": sweep, "report": report})
