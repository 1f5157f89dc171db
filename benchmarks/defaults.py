"""Every method with no settings, beside `simplecil`. Prints a Markdown table of final accuracies.

python benchmarks/defaults.py DATA_FOLDER... [--methods NAME...]

With --untrained, each method also runs with zero epochs, to show what training adds to its start.
Finished runs are kept in --out and are not repeated.
"""

import argparse
import json
import time
from pathlib import Path

import cambium
from cambium.methods.base import registry

BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
BASELINE = "simplecil"
TARGET = 0.8  # of the baseline's final accuracy


def methods_that_keep_old_classes():
    """`graft` is left out, because it starts from an imported classifier."""
    kinds = registry.available()
    return [name for name, kind in kinds.items() if not kind.forgets and name != "graft"]


def without_training(method):
    fields = registry.by_name(method).Settings.model_fields
    return {name: 0 for name in fields if name.endswith("epochs")}


def measured(method, data, arguments, trained=True):
    """Run the method on the data, unless its result has been kept."""
    variant = f"{arguments.image_size}px-{arguments.increment or 'default'}"
    name = method if trained else f"{method}-untrained"
    kept = arguments.out / f"{data.name}-{variant}" / f"{name}.json"
    if not kept.exists():
        start = time.process_time()
        result = cambium.run(
            method=method,
            data=data,
            backbone=BACKBONE,
            image_size=arguments.image_size,
            increment=arguments.increment,
            settings={} if trained else without_training(method),
            progress=False,
        )
        figures = {"accuracy": result.final_accuracy, "seconds": time.process_time() - start}
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(figures))
    return json.loads(kept.read_text())


def cells(method, data, arguments):
    figures = measured(method, data, arguments)
    share = figures["accuracy"] / measured(BASELINE, data, arguments)["accuracy"]
    row = [
        f"{figures['accuracy']:.1f}",
        f"{share:.0%}" if share >= TARGET else f"**{share:.0%}**",
        f"{figures['seconds']:.0f}",
    ]
    if arguments.untrained:
        row.append(f"{measured(method, data, arguments, trained=False)['accuracy']:.1f}")
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--methods", nargs="+", default=methods_that_keep_old_classes())
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--increment", type=int, help="classes in a stage")
    parser.add_argument("--untrained", action="store_true")
    arguments = parser.parse_args()
    titles = ["Method"]
    for data in arguments.data:
        titles += [data.name, f"Of `{BASELINE}`", "CPU seconds"]
        if arguments.untrained:
            titles.append("Untrained")
    print(f"| {' | '.join(titles)} |")
    print("|---" * len(titles) + "|")
    for method in arguments.methods:
        row = [cell for data in arguments.data for cell in cells(method, data, arguments)]
        print(f"| `{method}` | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
