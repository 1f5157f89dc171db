"""Every method's CIFAR-100 recipe, shrunk to what two cores can train. Prints a Markdown table.

python benchmarks/small_protocol.py CIFAR_100_FOLDER [--methods NAME...]

Finished runs in --out are not repeated, and an interrupted one resumes.
"""

import argparse
import json
from pathlib import Path

from common import CAMBIUM, link_subset, measure

RECIPES = Path(__file__).parents[1] / "recipes" / "cifar100"
BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
MOST_EPOCHS, EXEMPLARS_PER_CLASS = 5, 20


def run(method, data, out):
    recipe = [*CAMBIUM, "run", "--config", RECIPES / f"{method}.toml"]
    published = json.loads(measure(*recipe, "--dry-run").output)["settings"]
    changes = {
        key: min(value, MOST_EPOCHS)
        for key, value in published.items()
        if key.endswith("epochs") and value is not None
    }
    if "memory_per_class" in published:
        changes["memory_per_class"] = EXEMPLARS_PER_CLASS
    flags = [flag for key, value in changes.items() for flag in ("--set", f"{key}={value}")]
    protocol = ["--init-cls", 5, "--increment", 5, "--seed", 1993, "--shuffle", "--no-cache"]
    measure(*recipe, "--data", data, "--backbone", BACKBONE, *protocol, *flags, "--out", out)


def row(method, result):
    def pair(summary):
        return f"{summary['average_accuracy']:.1f} / {summary['final_accuracy']:.1f}"

    others = "; ".join(f"{head} {pair(found)}" for head, found in result["other_heads"].items())
    cost = f"{result['seconds']:.0f} | {result['peak_memory_mb'] / 1000:.1f}"
    return f"| `{method}` | {pair(result)} | {others} | {result['forgetting']:.1f} | {cost} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--methods", nargs="+", default=sorted(p.stem for p in RECIPES.iterdir()))
    parser.add_argument("--out", type=Path, default=Path("runs/small-protocol"))
    arguments = parser.parse_args()
    data = link_subset(arguments.data, arguments.out / "data", classes=20, train=100, test=50)
    print("| Method | Average / final | Other scores | Forgetting | Seconds | GB |")
    print("|---|---|---|---|---|---|")
    for method in arguments.methods:
        results = arguments.out / method / "results.json"
        if not results.exists():
            run(method, data, results.parent)
        print(row(method, json.loads(results.read_text())), flush=True)


if __name__ == "__main__":
    main()
