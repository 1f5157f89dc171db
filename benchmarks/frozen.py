"""Start-up, encoding, a whole SimpleCIL run and a warm rerun, each beside its baseline.

python benchmarks/frozen.py CIFAR_100_FOLDER [--only help encoding run warm]

The folder holds train/<class>/ and test/<class>/. `warm` first fills the cache if it is cold.
"""

import json
import statistics
import sys
from pathlib import Path

from common import CAMBIUM, VIT_B, link_subset, measure, run_parts

HERE = Path(__file__).parent


def cambium_run(data, out, *flags, **environment):
    protocol = ["--backbone", VIT_B, "--preprocess", "pilot", "--increment", 10]
    output = ["--format", "json", "--out", out, "--overwrite"]
    return measure(*CAMBIUM, "run", "--data", data, *protocol, *output, *flags, **environment)


def start_up(data, scratch):
    for name, command in (("python", [sys.executable, "-c", ""]), ("--help", [*CAMBIUM, "--help"])):
        print(f"{name}: {statistics.median(measure(*command).seconds for _ in range(9)):.2f} s")


def encoding(data, scratch):
    print(measure(sys.executable, HERE / "encoding.py", data / "test").output, end="")


def whole_run(data, scratch):
    subset = link_subset(data, scratch / "subset", classes=100, train=10, test=2)
    empty_cache = str(scratch / "cache")
    ours = cambium_run(subset, scratch / "out", "--method", "simplecil", CAMBIUM_CACHE=empty_cache)
    theirs = measure(sys.executable, HERE / "baseline.py", subset)
    print(f"baseline: {theirs}, final accuracy {json.loads(theirs.output)[-1]:.1f}")
    print(f"cambium: {ours}, final accuracy {json.loads(ours.output)['final_accuracy']:.1f}")
    print(f"whole run: {theirs.seconds / ours.seconds:.2f}x")


def warm_rerun(data, scratch):
    cambium_run(data, scratch / "out", "--method", "simplecil")
    for method, seed in (("simplecil", 1), ("lda", 2)):
        found = cambium_run(data, scratch / "out", "--method", method, "--seed", seed)
        print(
            f"warm {method}: {found}, {json.loads(found.output)['images_encoded']} images encoded"
        )


PARTS = {"help": start_up, "encoding": encoding, "run": whole_run, "warm": warm_rerun}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
