"""Every method's CIFAR-100 recipe, shrunk to what two cores can train. Prints a Markdown table.

python benchmarks/small_protocol.py CIFAR_100_FOLDER [--methods NAME...]

Finished runs in --out are not repeated, and an interrupted one resumes.
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import CAMBIUM, link_subset, measure

RECIPES = Path(__file__).parents[1] / "recipes" / "cifar100"
BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
EXEMPLARS_PER_CLASS = 20


def run(method, data, out, threads, most_epochs, more, given):
    recipe = [*CAMBIUM, "run", "--config", RECIPES / f"{method}.toml"]
    published = json.loads(measure(*recipe, "--dry-run").output)["settings"]
    changes = {
        key: min(value, most_epochs)
        for key, value in published.items()
        if key.endswith("epochs") and value is not None
    }
    if "memory_per_class" in published:
        changes["memory_per_class"] = EXEMPLARS_PER_CLASS
    assignments = [f"{key}={value}" for key, value in changes.items()] + more
    flags = [flag for assignment in assignments for flag in ("--set", assignment)]
    protocol = ["--init-cls", 5, "--increment", 5, "--seed", 1993, "--shuffle", "--no-cache"]
    places = ["--data", data, "--backbone", BACKBONE, "--out", out, *given]
    measure(*recipe, *places, *protocol, *flags, OMP_NUM_THREADS=str(threads))


def seconds(result):
    """On two cores: a run on one thread, beside others, counts half its CPU time."""
    if result["settings"]["machine"]["threads"] > 1:
        return result["seconds"]
    return sum(stage["cpu_seconds"] for stage in result["stages"]) / 2


def row(method, result):
    def pair(summary):
        return f"{summary['average_accuracy']:.1f} / {summary['final_accuracy']:.1f}"

    others = "; ".join(f"{head} {pair(found)}" for head, found in result["other_heads"].items())
    cost = f"{seconds(result):.0f} | {result['peak_memory_mb'] / 1000:.1f}"
    return f"| `{method}` | {pair(result)} | {others} | {result['forgetting']:.1f} | {cost} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--methods", nargs="+", default=sorted(p.stem for p in RECIPES.iterdir()))
    parser.add_argument("--out", type=Path, default=Path("runs/small-protocol"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, sharing the cores")
    parser.add_argument("--epochs", type=int, default=5, help="at most, in a phase")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--preprocess", help="in place of each recipe's")
    arguments = parser.parse_args()
    given = ["--preprocess", arguments.preprocess] if arguments.preprocess else []
    data = link_subset(arguments.data, arguments.out / "data", classes=20, train=100, test=50)
    print("| Method | Average / final | Other scores | Forgetting | Seconds | GB |")
    print("|---|---|---|---|---|---|")

    def finished(method):
        results = arguments.out / " ".join([method, *arguments.set, *given[1:]]) / "results.json"
        if not results.exists():
            threads = max(1, os.cpu_count() // arguments.jobs)
            run(method, data, results.parent, threads, arguments.epochs, arguments.set, given)
        return row(method, json.loads(results.read_text()))

    with ThreadPoolExecutor(arguments.jobs) as pool:
        for line in pool.map(finished, arguments.methods):
            print(line, flush=True)


if __name__ == "__main__":
    main()
